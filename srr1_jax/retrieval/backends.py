"""From the settings to a back end. Each is imported on use, so that a run loads only its own client."""

from contextlib import closing

from srr1_jax.config import RetrieverConfig
from srr1_jax.retrieval.caching import CachedRetriever
from srr1_jax.retrieval.protocol import Retriever
lazy from srr1_jax.retrieval.dense import DenseRetriever
lazy from srr1_jax.retrieval.embedded import EmbeddedRetriever
lazy from srr1_jax.retrieval.lucene import LuceneRetriever
lazy from srr1_jax.retrieval.ranking import HybridRetriever, RerankedRetriever
lazy from srr1_jax.retrieval.search_r1 import SearchR1Retriever


def open_retriever(config: RetrieverConfig) -> Retriever:
    """A back end that is known to be reachable and whole. Its index is built first if that is missing."""
    return ready(_open_backend(config), config)


def ready(backend: Retriever, config: RetrieverConfig) -> Retriever:
    """Any back end, behind the reranker if there is one, and behind the cache."""
    return CachedRetriever(
        RerankedRetriever(backend, config) if config.reranker else backend, config.cache_size
    )


def build_index(config: RetrieverConfig) -> str:
    """Builds or finishes the index, and says where it is and how many passages it holds."""
    with closing(_open_backend(config)) as backend:
        return backend.description


def reads_corpus(config: RetrieverConfig, retriever: Retriever) -> bool:
    """Whether `retriever.corpus` is what is searched. An index of the user's own leads with its name."""
    return bool(config.corpus) and ":" not in retriever.identity


def _open_backend(config: RetrieverConfig) -> Retriever:
    if config.backend == "embedded":
        return EmbeddedRetriever(config)
    if config.backend == "dense":
        return DenseRetriever(config)
    if config.backend == "hybrid":
        return HybridRetriever([DenseRetriever(config), EmbeddedRetriever(config)], config.candidates)
    if config.backend == "http":
        return SearchR1Retriever(config)
    return LuceneRetriever(config)
