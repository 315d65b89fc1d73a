"""The corpus as every index reads it: one stream of passages, and a key that names its content."""

from collections.abc import Iterator

from srr1_jax import data
from srr1_jax.config import RetrieverConfig, split_list
from srr1_jax.data.passages import passage_digest, read_rows
from srr1_jax.episode import Passage
from srr1_jax.errors import UserError
from srr1_jax.system.digests import digest

# Raise this when a change of analysis, layout or chunking means that old indexes must not be reused.
FORMAT_VERSION = 1
# Enough for any pool of question files, in about 100 MiB. Later repeats are dropped from results instead.
REMEMBERED_PASSAGES = 1_000_000


def corpus_key(config: RetrieverConfig) -> str:
    fingerprints = [data.fingerprint(source) for source in _sources(config)]
    return digest([fingerprints, config.passage_words, *sorted(split_list(config.columns))])


def index_name(key: str) -> str:
    return f"srr1-v{FORMAT_VERSION}-{key}"


def read_corpus(config: RetrieverConfig) -> Iterator[Passage]:
    """The passages of all sources without repeats, always in the same order, which resuming relies on."""
    seen: set[bytes] = set()
    for source in _sources(config):
        for passage in data.read_passages(source, config.passage_words, config.columns):
            if (mark := passage_digest(passage)) in seen:
                continue
            if len(seen) < REMEMBERED_PASSAGES:
                seen.add(mark)
            yield passage


def read_corpus_rows(config: RetrieverConfig) -> Iterator[Passage]:
    for source in _sources(config):
        yield from read_rows(source, config.columns)


def _sources(config: RetrieverConfig) -> list[str]:
    if sources := split_list(config.corpus):
        return sources
    raise UserError("there is nothing to search: set retriever.corpus to the files of passages")
