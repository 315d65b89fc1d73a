"""A user's own methods, rewards, retrievers, optimisers and options, as objects and by name."""

import json
import math
from pathlib import Path

import numpy as np
import optax
import pytest
import runs
import tiny

from srr1_jax import api, cli
from srr1_jax.agents import METHODS
from srr1_jax.cli.arguments import parse
from srr1_jax.config import default_config, load_config, preset
from srr1_jax.errors import UserError
from srr1_jax.run.registry import Registry
from srr1_jax.training.optimiser import rate_schedule

OWN = """
import dataclasses, optax, tiny
from srr1_jax.agents import srr1

def run(env):
    assert env.options.weight == 2
    yield from srr1.run(env)

def reward(episode, config):
    return config.options.weight * srr1.reward(episode, config)["reward"]

class Titles:
    async def search(self, queries, top_k):
        return [[p for p in tiny.PASSAGES if p.title in query][:top_k] for query in queries]

METHOD, RETRIEVER = dataclasses.replace(srr1.METHOD, run=run), Titles()
OPTIMISER = optax.sgd(0.1, momentum=0.9)
"""


def test_objects_and_their_names_are_one_run(fluent, tmp_path, monkeypatch, capsys):
    (tmp_path / "own_parts.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    import own_parts as own

    settings = fluent | {"options.weight": 2, "retriever.corpus": ""}
    objects = {"method": own.METHOD, "reward": own.reward, "retriever": own.RETRIEVER}
    api.train(None, settings | {"workdir": tmp_path / "whole"}, **objects, optimiser=own.OPTIMISER)
    api.train(None, settings | {"train.steps": 1}, **objects, optimiser=own.OPTIMISER)
    names = {"method": "METHOD", "reward.function": "reward", "retriever.backend": "RETRIEVER"}
    settings |= {key: f"own_parts:{name}" for key, name in (names | {"train.optimiser": "OPTIMISER"}).items()}
    assert runs.train(settings | {"options.weight": 3}) == 1
    assert "another options.weight;" in capsys.readouterr().err
    assert runs.train(settings | {"reward.function": f"{tmp_path}/own_parts.py:reward"}) == 0
    runs.assert_same_run(fluent["workdir"], tmp_path / "whole")

    assert cli.main(["ask", "--checkpoint", fluent["workdir"], "--config.method=own_parts:METHOD", "Hm"]) == 1
    assert "pass --config.retriever.backend=own_parts:RETRIEVER" in capsys.readouterr().err
    with api.load(fluent["workdir"], **objects) as policy:
        assert policy.prompt == "Search."
        assert policy.answer("Alm has which river") in tiny.FACTS.values()
    file, flags = (
        f"{fluent['workdir']}/episodes/step-000001.jsonl",
        runs.flags({k: settings[k] for k in names}),
    )
    assert cli.main(["score", file, *flags]) == 0
    again = [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()]
    assert again == pytest.approx([line["reward"] for line in runs.lines(file)])


def test_the_optimiser_and_the_schedule_set_the_size_of_a_step(fluent):
    settings = fluent | {"train.steps": 1, "train.warmup_steps": 4, "train.learning_rate": 0.4}
    api.train(None, settings | {"train.max_grad_norm": 0.01}, optimiser=optax.sgd)
    (line,), after = runs.metrics(fluent["workdir"]), runs.weights(fluent["workdir"])
    before = tiny.Stack.build(fluent).trainer.trained
    distance = math.hypot(*(np.linalg.norm(after[name] - before[name]) for name in after))
    assert line["grad_norm"] > 0.01
    assert (line["learning_rate"], distance) == pytest.approx((0.1, 0.1 * 0.01), rel=1e-3)


def test_the_warm_starts_schedule_sets_the_size_of_its_steps(fluent, tmp_path):
    def after(name, steps, schedule):
        warm = {"warm_start.steps": steps, "warm_start.schedule": schedule, "warm_start.learning_rate": 0.01}
        api.train(None, fluent | warm | {"train.steps": 0, "workdir": tmp_path / name})
        return np.concatenate([each.ravel() for each in runs.weights(tmp_path / name).values()])

    first = after("first", 1, "constant")
    whole, halved = after("whole", 2, "constant") - first, after("halved", 2, "linear") - first
    assert np.abs(whole).max() > 1e-3
    np.testing.assert_allclose(halved, whole / 2, atol=1e-6)
    assert [line["learning_rate"] for line in runs.metrics(tmp_path / "halved")] == [0.01, 0.005]


@pytest.mark.accelerators
@pytest.mark.parametrize(
    "optimiser",
    [
        optax.sgd(0.1),
        optax.adafactor(1e-3, min_dim_size_to_factor=32),
        optax.MultiSteps(optax.inject_hyperparams(optax.lion)(1e-3), 2),
        optax.contrib.schedule_free_adamw(1e-3),
    ],
    ids=["stateless", "factored", "wrapped", "with a copy of the weights"],
)
def test_any_optimisers_state_is_saved_and_resumes_on_another_mesh(fluent, tmp_path, use_devices, optimiser):
    api.train(None, fluent | {"workdir": tmp_path / "whole"}, optimiser=optimiser)
    api.train(None, fluent | {"train.steps": 1}, optimiser=optimiser)
    use_devices(2)
    api.train(None, fluent, optimiser=optimiser)
    runs.assert_same_run(fluent["workdir"], tmp_path / "whole", exactly=False)


@pytest.mark.parametrize(
    ("schedule", "warmup", "shares"),
    [
        ("constant", 0, [1] * 6),
        ("constant", 4, [0.25, 0.5, 0.75, 1, 1, 1]),
        ("linear", 2, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", 3, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        ("cosine", 10, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
    ],
)
def test_the_rate_at_each_step(schedule, warmup, shares):
    share = rate_schedule(schedule, 6, warmup)
    assert [share(step) for step in range(1, 7)] == pytest.approx(shares, abs=1e-6)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"method": len}, "must be a srr1_jax.agents.Method"),
        ({"reward": 3}, "must be a function"),
        ({"retriever": tiny.PASSAGES}, r"must have a method search\(queries, top_k\)"),
        ({"retriever": tiny.FixedRetriever(["text"])}, "must return a list of srr1_jax.episode.Passage"),
        ({"optimiser": optax.lbfgs()}, "must be an Optax transformation"),
    ],
)
def test_an_object_of_the_wrong_kind_is_refused(fluent, objects, message):
    with pytest.raises(UserError, match=message):
        api.train(None, fluent, **objects)
    assert not list(Path(fluent["workdir"]).glob("checkpoints/*"))


def identity(value):
    registry = Registry()
    return registry.identity(registry.add(value))


SCRIPTS = {
    "a global": "pen = VALUE\ndef reward(e, c): return max(pen for _ in 'a')",
    "a counter": "CALLS, pen = 0, VALUE\ndef reward(e, c):\n global CALLS\n CALLS += 1\n return pen",
    "a helper with a cache": "cache = {}\ndef f(): cache[1] = VALUE\ndef reward(e, c): return f() or cache",
    "arguments": "import argparse\na = argparse.Namespace(p=VALUE, n=STEPS)\nreward = lambda e, c: a.p",
    "a mapping": "weights, seen = {'a': VALUE}, []\nreward = lambda e, c: seen.append(weights['a'])",
    "a key": "API_KEY = 'STEPS'\ndef reward(e, c, pen=VALUE): return API_KEY, pen in {'a', 'b'}",
    "a closure": "def g(p):\n n = 0\n def f(*_):\n  nonlocal n\n  n += p\n return f\nreward = g(VALUE)",
    "a partial": "import functools\nreward = functools.partial(lambda e, c, pen: pen, pen=VALUE)",
    "an instance": (
        "class Judge:\n def __init__(self, pen): self.w, self.n, self.log = pen, 0, []\n"
        " def __call__(self, e, c):\n  self.n += self.w\n  self.log.append(1)\nreward = Judge(VALUE)"
    ),
    "a namesake": "def train(): return STEPS\nreward = lambda e, c: c and c.train or VALUE",
    "its own word": "def reward(e, c): return STEPS\nreward.identity = 'VALUE'",
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_scripts_reward_is_known_by_what_it_computes_and_not_by_its_state(script):
    def run(value, steps):
        scope = {"__name__": "__main__"}
        exec(script.replace("VALUE", value).replace("STEPS", steps), scope)
        return scope["reward"]

    used = run("0.5", "1")
    used(None, None)
    assert identity(used) == identity(run("0.5", "2")) != identity(run("0.25", "1"))


@pytest.mark.parametrize(
    "make",
    [
        optax.sgd,
        lambda rate: optax.adamw(optax.warmup_cosine_decay_schedule(0, rate, 10, 100)),
        lambda rate: optax.MultiSteps(optax.inject_hyperparams(optax.adam)(rate), 2),
        optax.contrib.muon,
    ],
)
def test_an_optimiser_is_known_by_its_settings(make):
    assert identity(make(0.5)) == identity(make(0.5)) != identity(make(0.25))


def test_a_function_that_was_imported_before_an_edit_is_not_taken_for_the_edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "edited_reward.py").write_text("def reward(e, c): return 1")
    from edited_reward import reward

    by_name = Registry().identity(f"{file}:reward")
    assert identity(reward) == by_name
    file.write_text("def reward(e, c): return 2")
    assert identity(reward) != Registry().identity(f"{file}:reward")
    assert identity(METHODS["research"]) == "research"


def test_options_keep_their_types_from_a_file_and_get_them_from_flags():
    config = preset("quickstart")
    config.options.version, config.options.weights = "1.0", {"a": 1}
    flags = ["version=1.50", "rate=1e-3", "strict=False", "name=007", "sizes=[1, 2]"]
    overrides = parse(["train", "--config", "x", *(f"--config.options.{flag}" for flag in flags)]).overrides
    loaded = load_config(config, overrides | {"options.text": "12"})
    expected = {"version": "1.50", "weights": {"a": 1}, "rate": 0.001, "strict": False, "name": "007"}
    assert loaded.options == load_config(loaded).options == expected | {"sizes": [1, 2], "text": "12"}
    with pytest.raises(AttributeError, match=r"--config\.options\.other=VALUE"):
        _ = loaded.options.other
    with pytest.raises(AttributeError):
        default_config().train.step = 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("judge_api_key", "sk-1"), ("items", 1), ("a.b", 1), ("f", len), ("x", math.nan), ("w", {1: 2})],
)
def test_an_option_that_cannot_be_saved_or_read_is_refused(name, value):
    with pytest.raises(UserError, match=f"options.{name}"):
        load_config(None, {f"options.{name}": value})


def test_a_list_stands_for_commas(tmp_path):
    config = load_config({"data": {"train": ["a.csv", tmp_path]}}, {"eval.methods": ("rag", "srr1")})
    assert (config.data.train, config.eval.methods) == (f"a.csv,{tmp_path}", "rag,srr1")
    with pytest.raises(UserError, match="workdir must be text"):
        load_config(None, {"workdir": ["a", "b"]})
