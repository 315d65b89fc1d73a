"""The sentence-transformers models of dense search and of reranking."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import sentence_transformers
lazy import torch
lazy import transformers

from srr1_jax.episode import Passage
from srr1_jax.errors import UserError, one_line
from srr1_jax.system.digests import digest
from srr1_jax.system.extras import require
from srr1_jax.system.hub_client import bound_hub_timeouts

E5_PREFIXES = {"query": "query: ", "document": "passage: "}


class Encoder:
    """Texts as vectors of length 1. One thread uses it at a time."""

    def __init__(self, name: str, device: str) -> None:
        name = os.path.expanduser(name)
        self._model = model = _load("SentenceTransformer", "retriever.encoder", name, device)
        if _is_e5(name) and not any(model.prompts.values()):
            model.prompts = dict(E5_PREFIXES)
        self.size: int = model.get_embedding_dimension()
        self.identity = digest([_weights_identity(model), model.prompts, model.max_seq_length])

    def queries(self, texts: Sequence[str]) -> np.ndarray:
        return self._vectors(self._model.encode_query, texts)

    def passages(self, passages: Sequence[Passage]) -> np.ndarray:
        return self._vectors(self._model.encode_document, [_text(passage) for passage in passages])

    def _vectors(self, encode: Any, texts: Sequence[str]) -> np.ndarray:
        vectors = encode(list(map(_encodable, texts)), normalize_embeddings=True, show_progress_bar=False)
        return np.ascontiguousarray(vectors, np.float32)


class CrossEncoder:
    """Scores a passage by reading it together with the query. One thread uses it at a time."""

    def __init__(self, name: str, device: str) -> None:
        self._model = _load("CrossEncoder", "retriever.reranker", os.path.expanduser(name), device)
        self.identity = _weights_identity(self._model)

    def scores(self, pairs: Sequence[tuple[str, Passage]]) -> list[float]:
        texts = [(_encodable(query), _encodable(_text(passage))) for query, passage in pairs]
        return self._model.predict(texts, show_progress_bar=False).tolist() if texts else []


def _is_e5(name: str) -> bool:
    """Whether the model was trained with E5's prefixes, which its settings do not state."""
    if (card := Path(name, "README.md")).is_file() and b'"query: "' in card.read_bytes():
        return True
    return bool(re.search(r"(?i)(^|[/_-])e5([/_@-]|$)", name)) and "instruct" not in name.lower()


def _load(kind: str, setting: str, name: str, device: str) -> Any:
    require("dense", setting)
    bound_hub_timeouts()
    transformers.logging.disable_progress_bar()
    repository, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    try:
        return getattr(sentence_transformers, kind)(repository, revision=revision or None, device=device)
    except Exception as error:  # the hub's, PyTorch's and the library's own share no narrower base
        raise UserError(f"{setting}: cannot load {name} on {device}: {one_line(error):.300}") from error


def _weights_identity(model: Any) -> str:
    hashed = hashlib.sha256()
    for weight in model.parameters():
        hashed.update(weight.detach().cpu().flatten().view(torch.uint8).numpy())
    return hashed.hexdigest()[:16]


def _text(passage: Passage) -> str:
    return f"{passage.title}\n{passage.text}" if passage.title else passage.text


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
