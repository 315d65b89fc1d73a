"""Search by meaning in this process: a query's vector against those of the passages."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
lazy import faiss

from srr1_jax.config import RetrieverConfig
from srr1_jax.episode import Passage
from srr1_jax.errors import UserError, one_line
from srr1_jax.retrieval.corpus import corpus_key, index_name, read_corpus, read_corpus_rows
from srr1_jax.retrieval.dense_index import PassageTable, open_vectors
from srr1_jax.retrieval.encoders import Encoder
from srr1_jax.retrieval.merging import MergedRequests
from srr1_jax.system.cache import cache_directory
from srr1_jax.system.digests import digest, file_digest

Nearest = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]  # gives scores, and passages' numbers
PROBES, PROBE_DEPTH = 8, 10


class DenseRetriever:
    """Exact search over vectors that it builds or, with `retriever.index`, over a FAISS index as it is."""

    def __init__(self, config: RetrieverConfig) -> None:
        key = corpus_key(config)
        self._encoder = encoder = Encoder(config.encoder, config.device)
        folder = cache_directory("indexes") / f"{index_name(key)}-dense"

        def unchanged(passages: Iterator[Passage]) -> Iterator[Passage]:
            yield from passages
            if corpus_key(config) != key:
                raise UserError("the corpus changed while it was being indexed: run the command again")

        if config.index:
            file = Path(os.path.expanduser(config.index))
            self.identity = digest([key, encoder.identity, file_digest(file)])
            self._passages = PassageTable(folder / "rows.sqlite", lambda: unchanged(read_corpus_rows(config)))
            self._nearest = self._existing(file, config.encoder)
        else:
            self.identity, file = digest([key, encoder.identity]), folder / f"{encoder.identity}.vectors"
            self._passages = PassageTable(folder / "passages.sqlite", lambda: unchanged(read_corpus(config)))
            self._nearest = partial(_exact, open_vectors(file, self._passages, encoder))
        self.description = f"{self._passages.count:,} passages under {config.encoder} in {file}"
        self._requests = MergedRequests(self._search, 1)

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        return self._requests.search(queries, top_k)

    def close(self) -> None:
        self._requests.close()
        self._passages.close()

    def _search(self, queries: list[str], top_k: int) -> list[list[Passage]]:
        _, numbers = self._nearest(self._encoder.queries(queries), top_k)
        return [self._passages.at(row[row >= 0]) for row in numbers]

    def _existing(self, file: Path, encoder: str) -> Nearest:
        """The index is mapped, and not read into memory. It must hold these passages under this encoder."""
        try:
            index = faiss.read_index(str(file), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
        except RuntimeError as error:
            raise UserError(f"retriever.index: {file} is no FAISS index: {one_line(error)[-200:]}") from None
        remedy = "set retriever.encoder to the model that built it; Search-R1's is intfloat/e5-base-v2"
        if index.d != self._encoder.size:
            raise UserError(
                f"{file} has vectors of {index.d}, and {encoder} gives {self._encoder.size}: {remedy}"
            )
        if index.ntotal != (count := self._passages.count):
            raise UserError(f"{file} has {index.ntotal:,} vectors, but retriever.corpus has {count:,} rows")
        probes = np.linspace(0, count - 1, PROBES).astype(int)
        _, found = index.search(self._encoder.passages(self._passages.at(probes)), min(PROBE_DEPTH, count))
        if (found == probes[:, None]).any(1).mean() < 0.5:
            raise UserError(f"{file} does not find the corpus's own passages: check their order, or {remedy}")
        return index.search


def _exact(vectors: np.ndarray, queries: np.ndarray, top_k: int) -> tuple[np.ndarray, np.ndarray]:
    return faiss.knn(queries, vectors, top_k, faiss.METRIC_INNER_PRODUCT)
