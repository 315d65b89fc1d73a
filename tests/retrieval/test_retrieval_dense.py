"""Dense, hybrid and reranked search, against sentence-transformers called directly."""

import json
import os
import random
import shutil
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
lazy import faiss
lazy import sentence_transformers
lazy import torch
lazy import transformers

from srr1_jax import cli
from srr1_jax.config import RetrieverConfig
from srr1_jax.episode import Passage
from srr1_jax.errors import UserError
from srr1_jax.retrieval import dense_index, open_retriever
from srr1_jax.retrieval.encoders import Encoder

WORDS = [f"w{number}" for number in range(200)]
PASSAGES = [Passage(WORDS[n], " ".join(random.Random(n).sample(WORDS, 6))) for n in range(50)]
TEXTS = [f"{passage.title}\n{passage.text}" for passage in PASSAGES]
QUERIES = ["w3 w7", "w100", "w20 w21 w22"]


def write_bert(folder, kind, seed=0, size=32):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", "passage", ":", *WORDS]
    transformers.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)}).save_pretrained(folder)
    shape = {"hidden_size": size, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(seed)
    config = transformers.BertConfig(vocab_size=len(tokens), num_labels=1, initializer_range=0.3, **shape)
    getattr(transformers, kind)(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("models") / "tiny-e5-small", "BertModel")


@pytest.fixture
def config(encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("SRR1_CACHE", str(tmp_path / "cache"))
    rows = (json.dumps({"contents": f'"{p.title}"\n{p.text}'}) + "\n" for p in PASSAGES)
    (tmp_path / "corpus.jsonl").write_text("".join(rows))
    return RetrieverConfig(backend="dense", corpus=str(tmp_path / "corpus.jsonl"), encoder=encoder)


def search(config, top_k=5):
    with closing(open_retriever(config)) as retriever:
        return retriever.search(QUERIES, top_k)


def vectors(encoder, prefix, texts):
    model = sentence_transformers.SentenceTransformer(encoder, device="cpu")
    return model.encode([prefix + text for text in texts], normalize_embeddings=True)


def nearest(encoder, query="query: ", passage="passage: "):
    scores = vectors(encoder, query, QUERIES) @ vectors(encoder, passage, TEXTS).T
    return [[PASSAGES[number] for number in np.argsort(-row)[:5]] for row in scores]


def test_dense_search_is_exact_and_only_e5_gets_prefixes(config, tmp_path):
    assert search(config) == nearest(config.encoder) != nearest(config.encoder, "", "")
    assert [len(found) for found in search(config, 60)] == [50] * 3
    other = replace(config, encoder=str(shutil.copytree(config.encoder, tmp_path / "other")))
    assert search(other) == nearest(config.encoder, "", "")
    (tmp_path / "other/README.md").write_text('Each text should start with "query: " or "passage: ".')
    assert search(other) == nearest(config.encoder)


def test_other_weights_under_one_name_get_another_index(config, tmp_path):
    config, identities = replace(config, encoder=str(tmp_path / "e5")), set()
    for seed in (1, 2):
        write_bert(config.encoder, "BertModel", seed)
        assert search(config) == nearest(config.encoder)
        with closing(open_retriever(config)) as retriever:
            identities.add(retriever.identity)
    assert len(identities) == 2


def test_a_build_resumes_after_its_last_whole_batch(config, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dense_index, "BATCH_PASSAGES", 16)
    encoded, encode = [], Encoder.passages

    def stopping(self, passages):
        encoded.append(len(passages))
        if len(encoded) == 3:
            raise KeyboardInterrupt
        return encode(self, passages)

    monkeypatch.setattr(Encoder, "passages", stopping)
    with pytest.raises(KeyboardInterrupt):
        search(config)
    (unfinished,) = tmp_path.glob("cache/indexes/*/*.unfinished")
    os.truncate(unfinished, unfinished.stat().st_size + 100)  # as a kill in a write leaves it
    assert search(config) == search(config) == nearest(config.encoder)
    assert encoded == [16, 16, 16, 16, 2]
    assert "resuming the index after 32 passages" in capsys.readouterr().err


def test_hybrid_fuses_reciprocal_ranks(config):
    rankings = search(config, 20), search(replace(config, backend="embedded"), 20)
    for found, *both in zip(search(replace(config, backend="hybrid")), *rankings, strict=True):
        scores = {p: sum(1 / (61 + each.index(p)) for each in both if p in each) for p in PASSAGES}
        assert [scores[passage] for passage in found] == sorted(scores.values(), reverse=True)[:5]


def test_a_reranker_orders_the_candidates(config, tmp_path):
    name = write_bert(tmp_path / "reranker", "BertForSequenceClassification")
    model, expected = sentence_transformers.CrossEncoder(name, device="cpu"), []
    for query, found in zip(QUERIES, search(config, 10), strict=True):
        scores = model.predict([(query, f"{p.title}\n{p.text}") for p in found])
        expected.append([found[place] for place in np.argsort(-scores)[:5]])
    assert search(replace(config, reranker=name, candidates=10)) == expected != search(config)


def test_a_faiss_index_is_searched_as_it_is_and_must_match(config, tmp_path):
    def with_index(rows):
        (index := faiss.IndexFlatIP(rows.shape[1])).add(rows)
        faiss.write_index(index, str(tmp_path / "e5_Flat.index"))
        return replace(config, index=str(tmp_path / "e5_Flat.index"), passage_words=1)  # no row is cut

    rows = vectors(config.encoder, "passage: ", TEXTS)
    assert search(with_index(rows)) == nearest(config.encoder)
    for wrong, message in (
        (rows[:, :16].copy(), "vectors of 16"),
        (rows[1:], "49 vectors"),
        (np.roll(rows, 1, 0), "check their order"),
    ):
        with pytest.raises(UserError, match=message):
            search(with_index(wrong))
    with pytest.raises(UserError, match="is no FAISS index"):
        search(replace(config, index=config.corpus))


def test_the_search_command_prints_the_hits_or_names_what_is_missing(config, capsys, monkeypatch):
    flags = [f"--config.retriever.{key}={getattr(config, key)}" for key in ("backend", "corpus", "encoder")]
    assert cli.main(["search", *flags, QUERIES[0]]) == 0
    best = nearest(config.encoder)[0][0]
    assert capsys.readouterr().out.startswith(f"[1] {best.title}\n{best.text}\n\n[2] ")
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert cli.main(["search", *flags, QUERIES[0]]) == 1
    assert "needs the dense extra" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.large
def test_the_default_encoder_finds_by_meaning(tmp_path):
    texts = {"Leave": "Staff get 25 days off each year.", "Food": "The canteen serves lunch from noon."}
    for title, text in texts.items():
        (tmp_path / f"{title}.txt").write_text(text)
    config = RetrieverConfig(backend="dense", corpus=str(tmp_path))
    with closing(open_retriever(config)) as retriever:
        found = retriever.search(["holiday allowance", "where can I eat"], 1)
    assert [passages[0].title for passages in found] == ["Leave", "Food"]
    expected = vectors(config.encoder, "query: ", ["holiday"])
    np.testing.assert_allclose(Encoder(config.encoder, "cpu").queries(["holiday"]), expected, atol=1e-5)
