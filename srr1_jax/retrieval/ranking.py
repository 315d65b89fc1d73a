"""Back ends that reorder what others find: two rankings fused into one, and a reranker."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from srr1_jax.config import RetrieverConfig
from srr1_jax.episode import Passage
from srr1_jax.retrieval.encoders import CrossEncoder
from srr1_jax.retrieval.merging import MergedRequests
from srr1_jax.retrieval.protocol import Retriever
from srr1_jax.system.digests import digest

RANK_OFFSET = 60  # reciprocal rank fusion's constant (Cormack et al. 2009)


class HybridRetriever:
    """A passage scores 1 / (60 + its rank) in each back end's best `candidates`."""

    def __init__(self, backends: Sequence[Retriever], candidates: int) -> None:
        self._backends, self._candidates = backends, candidates
        self.description = ", and ".join(backend.description for backend in backends)
        self.identity = digest([[backend.identity for backend in backends], candidates])

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        rankings = [backend.search(queries, max(top_k, self._candidates)) for backend in self._backends]
        return [_fused(each, top_k) for each in zip(*rankings, strict=True)]

    def close(self) -> None:
        for backend in self._backends:
            backend.close()


class RerankedRetriever:
    """Orders a back end's best `retriever.candidates` by a cross-encoder's scores."""

    def __init__(self, backend: Retriever, config: RetrieverConfig) -> None:
        self._backend, self._candidates = backend, config.candidates
        self._model = CrossEncoder(config.reranker, config.device)
        self.description = f"{backend.description}, reranked by {config.reranker}"
        self.identity = f"{backend.identity}+{digest([self._model.identity, config.candidates])}"
        self._requests = MergedRequests(self._search, 1)

    def search(self, queries: Sequence[str], top_k: int) -> list[list[Passage]]:
        return self._requests.search(queries, top_k)

    def close(self) -> None:
        self._requests.close()
        self._backend.close()

    def _search(self, queries: list[str], top_k: int) -> list[list[Passage]]:
        found = self._backend.search(queries, max(top_k, self._candidates))
        pairs = [(query, passage) for query, own in zip(queries, found, strict=True) for passage in own]
        scores = iter(self._model.scores(pairs))
        ranked = (zip(islice(scores, len(own)), own, strict=True) for own in found)
        return [[passage for _, passage in sorted(own, key=lambda pair: -pair[0])[:top_k]] for own in ranked]


def _fused(rankings: Sequence[Sequence[Passage]], top_k: int) -> list[Passage]:
    scores: Counter[Passage] = Counter()
    for ranking in rankings:
        scores.update({p: 1 / (RANK_OFFSET + rank) for rank, p in enumerate(dict.fromkeys(ranking), 1)})
    return [passage for passage, _ in scores.most_common(top_k)]
