"""A run goes by what it read, chooses `best/` on questions of its own, and says what it uses."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import runs

from srr1_jax import api, cli
from srr1_jax.config import load_config
from srr1_jax.errors import UserError
from srr1_jax.evaluation.compare import compare
from srr1_jax.report.runs import SavedRun
from srr1_jax.run.workdir import Workdir
from srr1_jax.system.storage import locate
from srr1_jax.training import metrics
from srr1_jax.training.demonstrations import Demonstrations
from srr1_jax.training.questions import RunQuestions


def validations(workdir):
    return [line for line in runs.metrics(workdir) if line["phase"] == "eval"]


def test_a_run_goes_on_with_what_it_read_and_records_that(fluent, tmp_path, monkeypatch):
    (folder := tmp_path / "inputs").mkdir()
    (folder / "reward.py").write_text("from srr1_jax.agents.srr1 import reward")
    fluent |= {"data.eval": shutil.copy(fluent["data.train"], folder / "eval.jsonl"), "eval.limit": 4}
    fluent |= {key: shutil.copy(fluent[key], folder) for key in ("data.train", "retriever.corpus")}
    fluent |= {"model.path": shutil.copytree(fluent["model.path"], folder / "model"), "model.lora_rank": 4}
    fluent |= {"reward.function": f"{folder}/reward.py:reward"}
    log = Workdir.log
    with monkeypatch.context() as patch:
        away = tmp_path / "away"
        patch.setattr(Workdir, "log", lambda *args: (away.exists() or folder.rename(away)) and log(*args))
        first = api.train(None, fluent)
    away.rename(folder)
    assert "gain" not in first  # the weights from before RL were away
    assert api.train(None, fluent)["rows"] == first["rows"]

    rows = [row | {"answer": "Nile"} for row in runs.lines(folder / "eval.jsonl")]
    (folder / "eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    edited = api.train(None, fluent)
    assert edited["rows"][0]["em"] == 0 < first["rows"][0]["em"]
    assert edited["settings"]["data"] != first["settings"]["data"]


def test_best_follows_the_method_on_held_out_questions_and_on_one_set(fluent, tmp_path, capsys):
    workdir, test = fluent["workdir"], fluent["data.train"].replace("train.jsonl", "test.jsonl")
    fluent |= {"data.eval": test, "eval.methods": "no_rag,srr1", "eval.every": 2, "train.batch": 27}
    fluent |= {"train.group": 2, "eval.limit": 12}
    assert runs.train(fluent) == 0
    assert "54 questions of" in capsys.readouterr().err
    held = [line for file in Path(workdir).glob("validation/*/episodes.jsonl") for line in runs.lines(file)]
    trained = {line["id"] for line in runs.episodes(workdir)}
    assert {line["method"] for line in held} == {"srr1"}
    assert (len(trained), len(trained | {line["id"] for line in held})) == (54, 60)
    scores = {line["step"]: line["f1"] for line in validations(workdir)}
    assert list(scores) == [0, 2]
    best = runs.saved_step(f"{workdir}/best")
    assert best == max(scores, key=scores.get)

    # On questions that no weights answer, the best is scored anew and never beaten.
    (tmp_path / "hard.jsonl").write_text(json.dumps({"question": "Alm has which river", "answer": "Nile"}))
    changes = {
        "data.validation": tmp_path / "hard.jsonl",
        "data.eval": "",
        "eval.methods": "",
        "train.steps": 4,
    }
    api.train(None, fluent | changes)
    assert runs.saved_step(f"{workdir}/best") == best
    assert {line["id"] for line in runs.episodes(workdir)} == trained
    assert SavedRun.read(locate(workdir), "run").points("eval", "f1") == [
        (n, 0) for n in sorted({best, 2, 4})
    ]
    assert [row["step"] for row in compare([workdir]).rows] == [4]


def test_weights_that_do_better_become_the_best(fluent, monkeypatch):
    scores = {0: 0.2, 1: 0.6, 2: 0.4}
    monkeypatch.setattr(
        "srr1_jax.evaluation.of_run.Validation.evaluate",
        lambda self, step, _: {"phase": "eval", "step": step, "set": self._set, "f1": scores[step]},
    )
    api.train(None, fluent | {"eval.every": 1})
    assert [path.name for path in Path(fluent["workdir"], "best").iterdir()] == ["1"]


def test_a_held_out_question_leaves_training_with_its_copies(world):
    twice = f"{world['data.train']},{world['data.train']}"
    config = load_config(None, world | {"data.train": twice, "eval.every": 1, "warm_start.steps": 1})
    questions = RunQuestions.of(config.data, config.warm_start, config.eval, None)
    held = {question.text for question in questions.validation["held out"].questions}
    assert len(questions.train) == 120 - 2 * len(held) < 120
    assert not held & {question.text for question in questions.train + questions.warm_start}
    with pytest.raises(UserError, match=r"eval\.every needs data\.validation"):
        RunQuestions.of(config.data, config.warm_start, config.eval, 0)
    assert (
        RunQuestions.of(config.data, config.warm_start, replace(config.eval, every=None), 12).train
        == questions.train
    )


def test_a_rewards_parts_do_not_replace_the_metrics(fluent, tmp_path):
    parts = {"reward": 1, "f1": 7, "kl": 7, "step": 7, "phase": 7, "mine": 7}
    (tmp_path / "reward.py").write_text(f"reward = lambda episode, config: {parts}")
    api.train(None, fluent | {"reward.function": f"{tmp_path}/reward.py:reward", "loss.kl_share": 1})
    line = runs.lines(Path(fluent["workdir"], "metrics.jsonl"))[0]
    sevens = {name for name, value in line.items() if value == 7}
    assert sevens == {"parts/f1", "parts/kl", "parts/step", "parts/phase", "mine"}
    assert {name for name in line.keys() - sevens if "/" not in name} == metrics.OURS - {"set"}
    assert cli.main(["score", f"{fluent['workdir']}/episodes/step-000001.jsonl"]) == 1


def test_a_runs_config_json_resumes_it_from_any_folder(fluent, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "Smith, J").mkdir()
    monkeypatch.chdir(folder)
    names = {key: Path(shutil.copy(fluent[key], folder)).name for key in ("data.train", "retriever.corpus")}
    api.train(None, fluent | names | {"workdir": "run", "train.steps": 1})
    monkeypatch.chdir(tmp_path)
    assert cli.main(["--config", f"{folder}/run/config.json", "--config.train.steps=2"]) == 0
    assert runs.saved_step(folder / "run") == 2
    assert cli.main(["ask", "--checkpoint", f"{folder}/run", "Alm has which river"]) == 0


def test_questions_too_long_to_start_are_named_as_the_cause(fluent, tmp_path):
    (tmp_path / "long.jsonl").write_text(json.dumps({"question": "river " * 400, "answer": "Tarn"}))
    with pytest.raises(UserError, match=r"agent.max_tokens cut off 100%; raise agent.max_tokens, in a new"):
        api.train(None, fluent | {"data.train": tmp_path / "long.jsonl", "train.patience": 1})


def test_rl_does_not_begin_on_the_questions_that_the_warm_start_showed(fluent, monkeypatch):
    shown, batch = [], Demonstrations.batch
    monkeypatch.setattr(Demonstrations, "batch", lambda *args: shown.extend(args[1]) or batch(*args))
    api.train(None, fluent | {"warm_start.steps": 2})
    assert len(shown) == 8
    assert not {question.id for question in shown} & {line["id"] for line in runs.episodes(fluent["workdir"])}
