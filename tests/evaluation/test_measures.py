"""Samples, parts of a data set, further columns, and the gain from RL."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import runs

from srr1_jax import api, cli
from srr1_jax.agents.answers import exact_match
from srr1_jax.data import read_questions
from srr1_jax.errors import UserError
from srr1_jax.evaluation.breakdown import parts_by_question
from srr1_jax.evaluation.compare import compare
from srr1_jax.evaluation.measures import question_scores


def scored(*predictions, gold="Paris"):
    rest = {"answers": [gold], "f1": 0, "reward": 0, "searches": 0, "input_tokens": 0}
    return question_scores([rest | {"prediction": p, "em": exact_match(p, [gold])} for p in predictions])


def test_pass_at_k_is_the_share_of_subsets_with_a_right_answer():
    predictions = ["Paris", "Rome", "Oslo", "paris", "Rome", "Bern"]
    scores = scored(*predictions)
    assert scores["em"] == pytest.approx(1 / 3)
    assert {name: value for name, value in scores.items() if "pass" in name} == {
        f"pass@{k}": pytest.approx(
            np.mean(["paris" in str(some).lower() for some in itertools.combinations(predictions, k)])
        )
        for k in (2, 4, 6)
    }


@pytest.mark.parametrize(
    ("predictions", "credit"),
    [
        (["Paris", "the paris.", "Rome"], 1),
        (["Paris", "Rome", "rome"], 0),
        (["", " ", "Paris"], 1),
        (["Rome", "Paris", "Oslo"], 1 / 3),
        (["", "", ""], 0),
    ],
)
def test_the_majority_votes_on_normalised_answers(predictions, credit):
    assert scored(*predictions)["majority@3"] == pytest.approx(credit)


@pytest.mark.parametrize(
    ("prediction", "gold", "covers"),
    [("It is Paris.", "paris", 1), ("Par", "Paris", 0), ("Rome", "The", 0), ("A", "A", 1), ("", "Paris", 0)],
)
def test_cover_em(prediction, gold, covers):
    assert scored(prediction, gold=gold)["cover_em"] == covers


def test_parts_come_from_columns_nested_fields_and_decompositions(tmp_path):
    rows = [{"Data Source": "nq", "extra": {"level": 2}}, {"Data Source": "hotpot", "extra": {}}]
    (file := tmp_path / "q.json").write_text(json.dumps([{"question": "Q", "answer": "A"} | r for r in rows]))
    first = read_questions("builtin:test")[0]
    data = {"own": read_questions(str(file)), "built": [first]}
    assert parts_by_question(data, ["data_source", "extra.level", "hops"]) == {
        ("own", "1"): ["data_source=nq", "extra.level=2"],
        ("own", "2"): ["data_source=hotpot", "extra.level=(none)"],
        ("built", first.id): [f"hops={first.id[0]}"],
    }
    with pytest.raises(
        UserError, match=r"no question has a column kind; they have Data Source, .*extra.level"
    ):
        parts_by_question(data, ["kind"])


@pytest.fixture
def tested(fluent, tmp_path):
    rows = runs.lines(fluent["data.train"].replace("train.jsonl", "test.jsonl"))[:9]
    lines = (json.dumps(row | {"topic": row["id"].split("-")[1]}) + "\n" for row in rows)
    (tmp_path / "test.jsonl").write_text("".join(lines))
    return fluent | {"data.eval": str(tmp_path / "test.jsonl"), "eval.temperature": 1.0}


def evaluate(settings, output):
    with api.load(None, None, settings) as policy:
        return policy.evaluate(str(output))


def test_samples_differ_and_each_value_of_a_column_has_its_row(tested, tmp_path):
    whole, *parts = evaluate(tested | {"eval.samples": 4, "eval.by": "topic"}, tmp_path / "four")["rows"]
    lines = runs.lines(tmp_path / "four/episodes.jsonl")
    assert [line["sample"] for line in lines] == [0, 1, 2, 3] * 9
    right = np.reshape([line["em"] for line in lines], (9, 4))
    assert whole["questions"] == 9
    assert whole["em"] == pytest.approx(right.mean())
    assert whole["em"] < whole["pass@4"] == pytest.approx(right.max(1).mean())
    assert {row["by"]: (row["questions"], row["em"]) for row in parts} == {
        f"topic={topic}": (3, pytest.approx(right[index::3].mean()))
        for index, topic in enumerate(("river", "mayor", "dish"))
    }
    assert "Majority@4" in (tmp_path / "four/results.md").read_text()

    evaluate(tested | {"eval.by": "topic"}, tmp_path / "one")
    assert [e["segments"] for e in runs.lines(tmp_path / "one/episodes.jsonl")] == [
        line["segments"] for line in lines[::4]
    ]
    differences = [row for row in compare([tmp_path / "one", tmp_path / "four"]).rows if "versus" in row]
    assert [row.get("by") for row in differences] == [None, "topic=dish", "topic=mayor", "topic=river"]
    with pytest.raises(UserError, match="another samples"):
        evaluate(tested, tmp_path / "four")


def test_own_metrics_are_columns_and_cost_no_episode(tested, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(
        "from pathlib import Path\n"
        "def letters(episode, prediction):\n"
        "    Path(__file__).with_name('called').touch()\n"
        "    return len(prediction)\n"
        "async def both(episode, prediction):\n"
        "    return {'read': episode.input_tokens, 'dish': episode.question.hops[0].question == 'dish'}\n"
        "def broken(episode, prediction):\n"
        "    return 1 / 0\n"
        "def f1(episode, prediction):\n"
        "    return 1\n"
        "def nothing(episode, prediction):\n"
        "    pass\n"
    )

    def measured(*names):
        metrics = [f"{tmp_path}/own.py:{name}" for name in names]
        return evaluate(tested | {"eval.metrics": metrics}, tmp_path / "out")["rows"][0]

    with pytest.raises(UserError, match=r"ZeroDivisionError.*own.py, line 8"):
        measured("broken")
    monkeypatch.setattr("srr1_jax.rollout.rollouts.Rollouts.run", None)  # the episodes were kept
    for name, message in (("f1", "a column f1 already"), ("nothing", "a finite number")):
        with pytest.raises(UserError, match=message):
            measured(name)
    row, lines = measured("letters", "both"), runs.lines(tmp_path / "out/episodes.jsonl")
    assert row["letters"] == pytest.approx(np.mean([len(line["prediction"]) for line in lines]))
    assert (row["dish"], row["read"]) == pytest.approx((1 / 3, row["input_tokens"]))
    assert "letters" in (tmp_path / "out/results.md").read_text()
    (tmp_path / "called").unlink()
    assert measured("letters", "both") == row
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize("warm_steps", [0, 1])
def test_train_ends_with_the_gain_over_the_start_of_rl(tested, tmp_path, capsys, warm_steps):
    workdir, settings = Path(tested["workdir"]), tested | {"warm_start.steps": warm_steps}
    assert runs.train(settings) == 0
    assert "after RL minus before RL" in capsys.readouterr().out
    with api.load(workdir / "warm_start") if warm_steps else api.load(None, None, settings) as start:
        (expected,) = start.evaluate(str(tmp_path / "start"))["rows"]
    results = json.loads((workdir / "eval/results.json").read_text())
    assert results["before"] == [expected | {"run": "before RL"}]
    assert results["gain"][0]["reward"] == pytest.approx(results["rows"][0]["reward"] - expected["reward"])
    after, before, gain = compare([workdir]).rows
    assert (after["step"], before["step"], gain["reward"]) == (2, warm_steps, results["gain"][0]["reward"])

    if warm_steps:
        shutil.rmtree(workdir / "warm_start")
        assert "gain" not in api.train(None, settings)
        assert "are gone" in capsys.readouterr().err
    else:
        assert "gain" not in api.train(None, settings | {"eval.before": False})


def test_seeds_of_real_runs_are_recognised_with_their_gain(tested, tmp_path):
    for seed in (0, 1):
        api.train(None, tested | {"seed": seed, "workdir": tmp_path / f"s{seed}", "train.steps": 1})
        assert cli.main(["eval", f"--checkpoint={tmp_path}/s{seed}", f"--output={tmp_path}/e{seed}"]) == 0
    rows, notes = compare([tmp_path / "s0", tmp_path / "s1"])
    assert [row.get("seeds") for row in rows] == [None, None, 2, None, None, 2, 2]
    assert (rows[-1]["versus"], notes) == ("s… (2 seeds) before RL", [])
    assert compare([tmp_path / "e0", tmp_path / "e1"]).rows[-1]["f1"] == rows[2]["f1"]
