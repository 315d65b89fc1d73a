"""The `report` command and the file that it writes."""

import math
import subprocess
import sys

import fsspec
import pytest
from etils.epath import backend, gpath
from report_cases import RIGHT, page_data, record, write_evaluation, write_run

from srr1_jax import cli
from srr1_jax.report import write_report
from srr1_jax.report.privacy import public_settings


def test_a_run_that_has_just_begun_needs_no_jax(tmp_path):
    write_run(tmp_path)
    program = (
        "import sys; from srr1_jax.cli import main; sys.exit(main(sys.argv[1:]) or 'jax' in sys.modules)"
    )
    command = [sys.executable, "-c", program, "report", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == f"{tmp_path}/report.html\n"
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(f"No {part} has" in page for part in ("training step", "evaluation", "episode"))


def test_curves_skip_missing_values_and_keep_phases_apart(tmp_path):
    lines = [
        {"phase": "warm_start", "step": 1, "loss": 2.0},
        {"phase": "eval", "step": 0, "reward": 0.5},
        {"phase": "rl", "step": 1, "reward": 0.1, "kl": None, "loss": 9},
        {"phase": "rl", "step": 2, "reward": math.nan},
        {"phase": "rl", "step": 3, "reward": 0.3, "kl": 0.0},
    ]
    page = write_report([write_run(tmp_path / "a", metrics=lines), write_run(tmp_path / "b")])
    assert page.parent.name == "a"
    assert {(c["phase"], c["metric"]): c["series"] for c in page_data(page)["charts"]} == {
        ("rl", "reward"): [[[1, 0.1], [3, 0.3]], []],
        ("rl", "kl"): [[[3, 0.0]], []],
        ("eval", "reward"): [[[0, 0.5]], []],
        ("warm_start", "loss"): [[[1, 2.0]], []],
    }


def test_no_episodes_leaves_no_text_and_no_path(tmp_path):
    secret = tmp_path / "secret"
    keys = (
        "workdir",
        "model.path",
        "data.train",
        "retriever.corpus",
        "agent.prompt_file",
        "retriever.ca_certs",
    )
    settings = dict.fromkeys(keys, f"{secret}/file") | {"retriever.url": "https://secret:9200"}
    settings["retriever.backend"] = "elasticsearch"
    settings |= {"method": f"{secret}/mine.py:METHOD", "reward.function": f"{secret}/mine.py:reward"}
    line = record(RIGHT) | {"by": ["town=Orvel"]}
    run = write_run(secret / "run", [[line]], [{"phase": "rl", "step": 1, "reward": 1.8}], settings)
    sources = {
        "dataset": f"{secret}/dev.jsonl",
        "source": f"{secret}/dev.jsonl",
        "weights": f"{run}, rl step 1",
    }
    own = [line | {"method": settings["method"]}]
    write_evaluation(run / "eval", own, before=own, **sources)
    other = write_evaluation(tmp_path / "other" / "run", [line, line | {"id": "2"}], **sources)
    command, page = (
        ["report", str(run), str(other), "--output", f"{tmp_path}/page.html"],
        tmp_path / "page.html",
    )
    words = ("Orvel", "Tarn", "secret", tmp_path.name)

    assert cli.main(command) == 0
    assert all(word in page.read_text(encoding="utf-8") for word in words)
    assert cli.main([*command, "--no-episodes"]) == 0
    text = page.read_text(encoding="utf-8")
    assert [word for word in words if word in text] == []
    assert "srr1 minus mine.py:METHOD" in text and "different questions for dev.jsonl" in text
    assert page_data(page)["charts"][0]["series"] == [[[1, 1.8]], []]
    alone = write_report(run, episodes=0).read_text(encoding="utf-8")
    assert "run minus run before RL" in alone and [word for word in words if word in alone] == []


def test_a_private_page_keeps_every_setting_that_is_a_fixed_choice():
    choices = {"loss.documents": "blocked", "model.dtype": "float32"}
    assert public_settings(choices | {"data.train": "secret.csv"}) == choices


def test_a_run_in_a_bucket(monkeypatch):
    memory = fsspec.filesystem("memory")
    monkeypatch.setattr(memory, "store", {})
    monkeypatch.setattr(memory, "pseudo_dirs", [""])
    monkeypatch.setattr(memory, "_strip_protocol", lambda path: "/" + path.removeprefix("gs://").strip("/"))
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda path: memory)
    monkeypatch.setattr(gpath._GPath, "_backend", backend.fsspec_backend)  # even beside TensorFlow
    write_run("gs://bucket/run", [[record(RIGHT)]])
    page = write_report("gs://bucket/run")
    assert "/bucket/run/report.html" in memory.store
    assert [episode["reward"] for episode in page_data(page)["episodes"]] == [pytest.approx(1.8)]


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({}, ["nowhere"], "is neither a workdir nor"),
        ({}, ["--output", "config.json"], "ends in .html"),
        ({}, ["--episodes", "-1"], "0 or more"),
        ({}, ["--episodes", "5", "--no-episodes"], "not allowed with"),
        ({}, ["--config.seed=1"], "takes no --config"),
        ({"config.json": '{"hidden_size": 8}'}, [], "is not a run's config"),
        ({"metrics.jsonl": "[]"}, [], "is not a run's metrics"),
        ({"episodes/step-000001.jsonl": '{"id": '}, [], "step-000001.jsonl, line 1, is not an episode"),
    ],
)
def test_mistakes_get_one_line_and_no_page(tmp_path, monkeypatch, capsys, files, flags, message):
    monkeypatch.chdir(write_run(tmp_path, [[]]))
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert cli.main(["report", ".", *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "report.html").exists()
