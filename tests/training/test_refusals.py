"""Runs that must not start, or must not go on."""

import json

import numpy as np
import pytest
import runs
from runs import train

from srr1_jax import api
from srr1_jax.errors import UserError
from srr1_jax.training import trainer


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.stesp": 1}, "did you mean train.steps?"),
        ({"train.steps": "many"}, "train.steps must be a whole number"),
        ({"mesh.tensor": 3}, "mesh.tensor=3 does not divide the model's KV heads"),
        ({"mesh.fsdp": 2}, "need 2 devices, but there are 1"),
        (
            {"retriever.backend": "http", "retriever.url": "http://127.0.0.1:1", "retriever.corpus": ""},
            "127.0.0.1:1",
        ),
        ({"retriever.backend": "elasticsearch", "retriever.url": "http://127.0.0.1:1"}, "127.0.0.1:1"),
        ({"retriever.url": "http://me:secret@127.0.0.1:1"}, "must not hold a password"),
        ({"data.eval": "nowhere.jsonl"}, "nowhere.jsonl"),
        ({"retriever.url": "http://[::1:9200"}, "not a URL"),
        ({"mesh.coordinator": "127.0.0.1:1", "mesh.processes": 2, "mesh.process": 2}, "below that"),
        (
            {"warm_start.steps": 1, "warm_start.data": "builtin:train@1", "agent.max_searches": 1},
            "do not fit agent.max_searches=1",
        ),
        ({"method": "rag"}, "no reward to train on"),
        ({"rollout.cache_tokens": 10**12}, "GiB on each of"),
    ],
)
def test_a_mistake_is_one_line_before_any_weights_load(
    fluent, changes, message, monkeypatch, capsys, no_back_off
):
    monkeypatch.setattr("srr1_jax.model.start.Start.load", None)
    assert train(fluent | changes) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "secret" not in line


def test_repeated_nan_gradients_stop_the_run_with_its_weights_whole(unbroken, tmp_path, monkeypatch, capsys):
    settings = unbroken[0] | {"workdir": tmp_path}
    train(settings | {"train.steps": 1})
    before, apply = runs.weights(tmp_path), trainer.Trainer.apply
    monkeypatch.setattr(
        trainer.Trainer,
        "apply",
        lambda self, g, rate: apply(self, {k: v * np.nan for k, v in g.items()}, rate),
    )
    assert train(settings) == 1
    assert "not finite in 3 steps" in capsys.readouterr().err
    assert [(line["skipped"], line["grad_norm"]) for line in runs.metrics(tmp_path)[3:]] == [(1, None)] * 3
    np.testing.assert_equal(runs.weights(tmp_path), before)


@pytest.mark.parametrize("skip", [False, True])
def test_a_run_that_learns_nothing_stops_and_says_why(fluent, random_model, tmp_path, skip):
    fluent |= {"train.steps": 9, "train.patience": 2, "loss.skip_equal_groups": skip}
    with pytest.raises(UserError, match=r"0% of episodes have the right format.*no warm start"):
        api.train(None, fluent | {"model.path": random_model})
    assert [line["row_tokens"] > 0 for line in runs.metrics(fluent["workdir"])] == [not skip] * 2

    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Alm has which river", "answer": "Nile"}))
    changes = {"workdir": tmp_path / "other", "data.train": tmp_path / "rows.jsonl", "rollout.top_p": 0.5}
    with pytest.raises(UserError, match="corpus holds the answers"):
        api.train(None, fluent | changes)
