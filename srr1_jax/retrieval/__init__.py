"""Search over a corpus: by words, by meaning or by both in this process, or on a server."""

from srr1_jax.retrieval.backends import build_index, open_retriever, reads_corpus
from srr1_jax.retrieval.protocol import RetrievalError, Retriever

__all__ = ["RetrievalError", "Retriever", "build_index", "open_retriever", "reads_corpus"]
