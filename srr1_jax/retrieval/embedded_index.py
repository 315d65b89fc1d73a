"""Building, resuming and opening a tantivy index on disk.

tantivy's ties, rounding and pruning all depend on how passages fall into segments. So the build makes
the segments a function of the corpus alone: one indexing thread, commits at fixed counts, and every merge
finished before the next batch begins.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from tantivy import (
    DocAddress,
    Document,
    Filter,
    Index,
    IndexWriter,
    Schema,
    SchemaBuilder,
    Searcher,
    TextAnalyzer,
    TextAnalyzerBuilder,
    Tokenizer,
)

from srr1_jax.config import RetrieverConfig
from srr1_jax.data.passages import passage_digest
from srr1_jax.episode import Passage
from srr1_jax.errors import UserError, one_line
from srr1_jax.retrieval.corpus import corpus_key, read_corpus
from srr1_jax.retrieval.locking import building
from srr1_jax.retrieval.protocol import RetrievalError
from srr1_jax.retrieval.text import indexed_text
from srr1_jax.system.progress import Progress, say

BATCH_PASSAGES = 250_000
WRITER_BYTES = 512 * 2**20
# Written last, with the number of passages. An index without it is never searched.
COMPLETE = "complete"
_ELSEWHERE = "set SRR1_CACHE to a folder that you can write to"


class _CorpusChanged(Exception):
    """The unfinished index may hold other passages than those that its key names."""


def open_index(config: RetrieverConfig, key: str, folder: Path) -> tuple[Schema, Searcher]:
    """Opens the index of the corpus with this key, after building whatever is missing of it."""
    with reading(folder):
        if not (folder / COMPLETE).exists():
            _build_once(config, key, folder)
        # tantivy locks a file in the folder even to read, so it gets a folder of links that is ours.
        # The searcher maps every file at once, and outlives the links.
        # Its first reader's thread may still take that lock while the folder is being removed.
        with TemporaryDirectory(ignore_cleanup_errors=True) as links:
            for file in folder.absolute().iterdir():
                if not file.name.startswith("."):
                    file.open("rb").close()  # tantivy would report a refusal as damage
                    Path(links, file.name).symlink_to(file)
            index = Index.open(links)
            index.config_reader("manual")  # the default polls the folder from a thread of its own
            searcher = index.searcher()
        if searcher.num_docs != (expected := int((folder / COMPLETE).read_text())):
            raise ValueError(f"it holds {searcher.num_docs:,} of {expected:,} passages")
    return index.schema, searcher


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Explains a failure to read the index. Only a damaged one of the user's own is to be deleted."""
    try:
        yield
    except OSError as error:
        refused = isinstance(error, PermissionError)
        remedy = f"have its owner run chmod -R a+rX {folder}" if refused else "check that disk"
        raise RetrievalError(
            f"cannot open the index ({one_line(error)}): {remedy}, or {_ELSEWHERE}"
        ) from None
    except ValueError as error:
        remedy = f"delete {folder} to have it rebuilt" if _is_ours(folder) else _ELSEWHERE
        raise RetrievalError(f"cannot read the index in {folder} ({one_line(error)}): {remedy}") from None


def stored_passage(searcher: Searcher, address: DocAddress) -> Passage:
    document = searcher.doc(address)
    return Passage(document["title"][0].decode(), document["text"][0].decode())


def analyzer() -> TextAnalyzer:
    builder = TextAnalyzerBuilder(Tokenizer.simple())
    for step in (Filter.remove_long(256), Filter.lowercase(), Filter.ascii_fold(), Filter.stemmer("english")):
        builder = builder.filter(step)
    return builder.build()


def _is_ours(folder: Path) -> bool:
    return os.access(folder, os.W_OK) and folder.stat().st_uid == os.geteuid()


def _build_once(config: RetrieverConfig, key: str, folder: Path) -> None:
    """One process builds and the others wait."""
    try:
        with building(folder):
            try:
                if not (folder / COMPLETE).exists():
                    folder.mkdir(exist_ok=True)
                    (unfinished := folder / f"{COMPLETE}.tmp").write_text(str(_build(config, key, folder)))
                    # tantivy keeps these from other users, whatever the umask.
                    for file in folder.glob("*.json"):
                        shutil.copymode(unfinished, file)
                    unfinished.replace(folder / COMPLETE)
            except _CorpusChanged:
                shutil.rmtree(folder)
                raise UserError(
                    "the corpus changed while it was being indexed: run the command again"
                ) from None
    except (OSError, ValueError) as error:  # tantivy reports a full disk as a ValueError
        remedy = f"make room there, delete that folder, or {_ELSEWHERE}" if _is_ours(folder) else _ELSEWHERE
        raise UserError(f"cannot build the index in {folder} ({one_line(error)}): {remedy}") from error


def _build(config: RetrieverConfig, key: str, folder: Path) -> int:
    """Adds the passages that follow the last commit, and returns how many there are in all."""
    schema = SchemaBuilder()
    schema.add_text_field("words", tokenizer_name="words", index_option="freq")
    schema.add_bytes_field("title", stored=True)  # as bytes, since a text field is always indexed
    schema.add_bytes_field("text", stored=True)
    index = Index(schema.build(), str(folder))
    index.register_tokenizer("words", analyzer())
    passages = read_corpus(config)
    if done := index.searcher().num_docs:
        say(f"resuming the index after {done:,} passages")
        # The build that was cut short may have read an edited corpus, and never have come to notice.
        if _checksum(_stored(index, folder)) != _checksum(islice(passages, done)):
            raise _CorpusChanged
    with Progress("indexing passages") as progress:
        # tantivy orders segments by size, and equal ones at random: each batch is one smaller than the last.
        for end in accumulate(count(BATCH_PASSAGES, -1)):
            # A batch that is only skipped still commits, which redoes a merge that a kill cut short.
            with _batch(index) as writer:
                for passage in islice(passages, max(0, end - done)):
                    writer.add_document(_document(passage))
                    done += 1
                    if done % 1000 == 0:
                        progress.update(done)
            if done < end:
                break
    if corpus_key(config) != key:
        raise _CorpusChanged
    return done


def _stored(index: Index, folder: Path) -> Iterator[Passage]:
    searcher = index.searcher()
    for number, segment in enumerate(json.loads((folder / "meta.json").read_bytes())["segments"]):
        for position in range(segment["max_doc"]):
            yield stored_passage(searcher, DocAddress(number, position))


def _checksum(passages: Iterable[Passage]) -> int:
    """A hash of the passages that ignores their order, which the index's segments do not keep."""
    total = 0
    with Progress("checking passages") as progress:
        for done, passage in enumerate(passages, 1):
            total += int.from_bytes(passage_digest(passage))
            if done % 1000 == 0:
                progress.update(done)
    return total


@contextmanager
def _batch(index: Index) -> Iterator[IndexWriter]:
    """Commits all or nothing. The writer's own `with` would commit half a batch on Ctrl-C."""
    writer = index.writer(WRITER_BYTES, num_threads=1)
    try:
        yield writer
        writer.commit()
    finally:
        writer.wait_merging_threads()


def _document(passage: Passage) -> Document:
    document = Document()
    document.add_text("words", indexed_text(passage))
    document.add_bytes("title", passage.title.encode())
    document.add_bytes("text", passage.text.encode())
    return document
