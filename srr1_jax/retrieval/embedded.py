"""BM25 in this process, over a tantivy index on disk.

tantivy's ties, rounding and pruning all depend on how passages fall into segments. So the build makes
the segments a function of the corpus alone: one indexing thread, commits at fixed counts, and every merge
finished before the next batch begins.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, islice, repeat
from pathlib import Path

from filelock import FileLock, Timeout
from tantivy import (
    Document,
    Filter,
    Index,
    IndexWriter,
    Occur,
    Query,
    SchemaBuilder,
    TextAnalyzer,
    TextAnalyzerBuilder,
    Tokenizer,
)

from srr1_jax.cache import cache_directory
from srr1_jax.config import RetrieverConfig
from srr1_jax.episode import Passage
from srr1_jax.errors import UserError, one_line
from srr1_jax.progress import Progress, say
from srr1_jax.retrieval.corpus import index_name, read_corpus
from srr1_jax.retrieval.protocol import RetrievalError
from srr1_jax.retrieval.text import indexed_text, keywords

BATCH_PASSAGES = 250_000
WRITER_BYTES = 512 * 2**20
# Written last, with the number of passages. An index without it is never searched.
COMPLETE = "complete"


class EmbeddedRetriever:
    def __init__(self, config: RetrieverConfig) -> None:
        self._folder = folder = cache_directory("indexes") / index_name(config)
        if not (folder / COMPLETE).exists():
            _build_once(config, folder)
        try:
            index = Index.open(str(folder))
            index.config_reader("manual")  # the default polls the folder from a thread of its own
            self._schema, self._searcher = index.schema, index.searcher()
            if self._searcher.num_docs != (expected := int((folder / COMPLETE).read_text())):
                raise ValueError(f"it holds {self._searcher.num_docs:,} of {expected:,} passages")
        except (OSError, ValueError) as error:
            raise self._damaged(error) from None
        self._analyzer = _analyzer()
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 32), "search")  # tantivy frees the GIL
        self.description = f"{expected:,} passages in {folder}"

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        # Here and not in the pool, where the threads would queue for the GIL.
        unions = [self._any_term(query) for query in queries]
        try:
            return list(self._threads.map(self._best, unions, repeat(top_k)))
        except ValueError as error:
            raise self._damaged(error) from None

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _any_term(self, query: str) -> Query:
        """Built from terms, since tantivy's parser reads ordinary punctuation as syntax."""
        terms = self._analyzer.analyze(keywords(query))
        return Query.boolean_query(
            [(Occur.Should, Query.term_query(self._schema, "words", term, "freq")) for term in terms]
        )

    def _best(self, query: Query, top_k: int) -> list[Passage]:
        hits = self._searcher.search(query, top_k, count=False).hits  # counting would turn pruning off
        documents = [self._searcher.doc(address) for _, address in hits]
        return [Passage(found["title"][0].decode(), found["text"][0].decode()) for found in documents]

    def _damaged(self, error: Exception) -> RetrievalError:
        cause = one_line(error)
        return RetrievalError(f"cannot read the index ({cause}): delete {self._folder} to have it rebuilt")


def _analyzer() -> TextAnalyzer:
    builder = TextAnalyzerBuilder(Tokenizer.simple())
    for step in (Filter.remove_long(256), Filter.lowercase(), Filter.ascii_fold(), Filter.stemmer("english")):
        builder = builder.filter(step)
    return builder.build()


def _build_once(config: RetrieverConfig, folder: Path) -> None:
    """One process builds and the others wait. The system frees the lock of a process that is killed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            say(f"waiting for another process to build {folder}")
            lock.acquire()
        try:
            if not (folder / COMPLETE).exists():
                (unfinished := folder / f"{COMPLETE}.tmp").write_text(str(_build(config, folder)))
                unfinished.replace(folder / COMPLETE)
        finally:
            lock.release()
    except (OSError, ValueError) as error:  # tantivy reports a full disk as a ValueError
        raise UserError(
            f"cannot build the index in {folder} ({one_line(error)}): "
            "make room there, delete that folder, or set SRR1_CACHE to another"
        ) from error


def _build(config: RetrieverConfig, folder: Path) -> int:
    """Adds the passages that follow the last commit, and returns how many there are in all."""
    schema = SchemaBuilder()
    schema.add_text_field("words", tokenizer_name="words", index_option="freq")
    schema.add_bytes_field("title", stored=True)  # as bytes, since a text field is always indexed
    schema.add_bytes_field("text", stored=True)
    index = Index(schema.build(), str(folder))
    index.register_tokenizer("words", _analyzer())
    if committed := index.searcher().num_docs:
        say(f"resuming the index after {committed:,} passages")

    passages, done = read_corpus(config), 0
    with Progress("indexing passages") as progress:
        # tantivy orders segments by size, and equal ones at random: each batch is one smaller than the last.
        for size in count(BATCH_PASSAGES, -1):
            end = done + size
            # A batch that is only skipped still commits, which redoes a merge that a kill cut short.
            with _batch(index) as writer:
                for passage in islice(passages, size):
                    done += 1
                    if done > committed:
                        writer.add_document(_document(passage))
                    if done % 1000 == 0:
                        progress.update(done, "" if done > committed else "already indexed")
            if done < end:
                break
    return done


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
