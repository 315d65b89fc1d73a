"""The real hub client against a stand-in for the hub on the loopback interface."""

import json

import pytest
from hub_stand_in import Handler, serve_hub
from huggingface_hub import constants
from huggingface_hub.hf_api import api

from srr1_jax.config import load_config
from srr1_jax.config.inputs import retriever_config
from srr1_jax.data import fingerprint, hub, read_passages, read_questions
from srr1_jax.errors import UserError
from srr1_jax.retrieval.corpus import read_corpus

ROOT = "hf://datasets/owner/wiki"
SHARDS = f"{ROOT}/en/*.jsonl"


@pytest.fixture
def stand_in():
    with serve_hub({}) as server:
        yield server


@pytest.fixture
def server(stand_in, tmp_path, monkeypatch):
    server = stand_in
    server.files = {
        ".gitattributes": "*.parquet filter=lfs",
        "en/1.jsonl": '{"text": "Second."}',
        "en/0.jsonl": '{"text": "First."}',
        "en/old/0.jsonl": '{"text": "Old."}',
        "dev.jsonl": '{"question": "Q?", "answer": "A"}',
    }
    url = server.url
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(api, "endpoint", url)
    hub._listing.cache_clear()
    return server


def texts(source):
    return [passage.text for passage in read_passages(source, 100)]


def fetched(server):
    return {path.rpartition("/")[2] for path in server.requests if path.endswith(".jsonl")}


def test_shards_are_fetched_one_by_one_and_then_serve_offline(server, monkeypatch):
    online = fingerprint(SHARDS)
    assert fetched(server) == set()
    assert next(read_passages(SHARDS, 100)).text == "First."
    assert fetched(server) == {"0.jsonl"}
    assert texts(SHARDS) == ["First.", "Second."]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub._listing.cache_clear()
    server.requests.clear()
    assert (fingerprint(SHARDS), texts(SHARDS), server.requests) == (online, ["First.", "Second."], [])
    with pytest.raises(UserError, match=r"dev\.jsonl cannot be fetched"):
        read_questions(f"{ROOT}/dev.jsonl")
    with pytest.raises(UserError, match="run once online"):
        fingerprint("hf://datasets/owner/other/dev.jsonl")


def refuse(monkeypatch, status, code=""):
    def answer(handler):
        handler.send_response(status)
        handler.send_header("X-Error-Code", code)
        handler.send_header("Content-Length", 0)
        handler.end_headers()

    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(Handler, method, answer)
    hub._listing.cache_clear()


@pytest.mark.parametrize("status", [401, 429])
def test_a_refusal_does_not_stop_what_is_cached(server, monkeypatch, status):
    before = fingerprint(SHARDS), texts(SHARDS)
    refuse(monkeypatch, status)
    assert (fingerprint(SHARDS), texts(SHARDS)) == before


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_gated_data_set_says_to_log_in(server, monkeypatch, is_listed):
    if is_listed:
        fingerprint(SHARDS)
    refuse(monkeypatch, 401, "GatedRepo")
    with pytest.raises(UserError, match="log in with `hf auth login`"):
        texts(SHARDS)


def test_a_fingerprint_follows_only_the_named_files(server):
    before = fingerprint(SHARDS)
    for name, is_named in [("dev.jsonl", False), ("en/1.jsonl", True)]:
        server.files[name] += "\n"
        hub._listing.cache_clear()
        assert (fingerprint(SHARDS) != before) == is_named


def test_a_path_is_a_file_a_folder_or_a_glob(server):
    assert read_questions(f"{ROOT}/dev.jsonl")[0].answers == ("A",)
    assert texts(f"{ROOT}/en") == ["First.", "Second.", "Old."]
    assert texts(f"{ROOT}/**/0.jsonl") == ["First.", "Old."]
    with pytest.raises(UserError, match=r"no such file in the data set, which has dev\.jsonl, en"):
        texts(f"{ROOT}/fr/*.jsonl")
    with pytest.raises(UserError, match="expected hf://datasets/OWNER"):
        texts("hf://owner/wiki/dev.jsonl")


def test_the_preset_for_natural_questions_reads_that_data_sets_layout(server):
    for split in ("train", "validation", "test"):
        row = {"example_id": 7, "question": f"{split}?", "answers": ["A"], "text": f"A {split}."}
        server.files[f"{split}_dataset.json"] = json.dumps([row | {"idx_gold_in_corpus": 1}])
    config = load_config("smol135m_nq")
    assert [question.text for question in read_questions(config.data.train)] == ["validation?"]
    assert [passage.text for passage in read_corpus(retriever_config(config))] == ["A validation.", "A test."]
