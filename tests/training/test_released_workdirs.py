"""Workdirs that released versions wrote. Each version comes from the repository's history and really runs."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import runs
import safetensors.numpy

from srr1_jax import cli
from srr1_jax.model.folder import weight_files

RELEASES = {"0.1.0": "0303ae1"}


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """Runs that version's command line."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASES[request.param]], cwd=runs.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the history lacks version {request.param}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

    def run(*words):
        environment = runs.environment(1, PYTHONPATH=str(folder))
        subprocess.run([sys.executable, folder / "run.py", *map(str, words)], env=environment, check=True)

    return run


def as_released(lines):
    added = ("terms", "dropped", "metadata", "limit")
    return [{k: v for k, v in line.items() if k not in added} for line in lines]


def tensors(folder):
    return {k: v for file in weight_files(str(folder)) for k, v in safetensors.numpy.load_file(file).items()}


@pytest.mark.large
@pytest.mark.parametrize("changes", [{}, {"model.lora_rank": 4}], ids=["full", "lora"])
def test_a_released_workdir_evaluates_exports_and_resumes(release, fluent, tmp_path, changes):
    settings = (
        fluent | changes | {"data.eval": fluent["data.train"], "eval.limit": 4, "train.learning_rate": 1e-4}
    )
    ours, theirs = tmp_path / "run", tmp_path / "theirs"
    settings["agent.turn_tokens"] = 8192
    release(*runs.train_command(settings | {"train.steps": 1}))
    release("export", "--checkpoint", ours, "--output", tmp_path / "their-export")
    assert json.loads((ours / "identity.json").read_text())["format"] == 1
    shutil.copytree(ours, theirs)
    release(*runs.train_command(settings | {"workdir": theirs, "train.steps": 3}))

    assert cli.main(["eval", "--checkpoint", str(ours), "--output", str(tmp_path / "eval")]) == 0
    assert as_released(runs.lines(tmp_path / "eval/episodes.jsonl")) == runs.lines(
        ours / "eval/episodes.jsonl"
    )
    assert cli.main(["export", "--checkpoint", str(ours), "--output", str(tmp_path / "export")]) == 0
    np.testing.assert_equal(tensors(tmp_path / "export"), tensors(tmp_path / "their-export"))

    evaluations = sorted((ours / "eval").iterdir())
    settings["agent.turn_tokens"] = 1024  # as the paper's presets have changed
    for steps in (1, 2, 3):  # the second resume finds a folder of today's format
        assert runs.train(settings | {"train.steps": steps}) == 0
        assert json.loads((ours / "config.json").read_text())["loss"]["kl_share"] == 1
        assert set((ours / "eval").iterdir()) > set(evaluations)
    assert as_released(runs.episodes(ours)) == runs.episodes(theirs)
    for one, other in zip(runs.metrics(ours), runs.metrics(theirs), strict=True):
        for name in ("loss", "grad_norm", "kl", "entropy"):
            assert one[name] == pytest.approx(other[name], rel=1e-3, abs=1e-6)
    expected = runs.weights(theirs)
    for name, weight in runs.weights(ours).items():
        np.testing.assert_allclose(weight, expected[name], rtol=0, atol=1e-5)


@pytest.mark.large
def test_a_released_run_keeps_the_defaults_that_it_began_with(release, fluent, tmp_path, capsys, monkeypatch):
    """Generated data in its corpus and warm start, no held-out questions, and the ablation's own prompt."""
    monkeypatch.setenv("SRR1_CACHE", str(tmp_path / "cache"))
    rows = [
        {k: row[k] for k in ("question", "answer", "paragraphs")} for row in runs.lines(fluent["data.train"])
    ]
    (tmp_path / "plain.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {key: fluent[key] for key in ("model.path", "workdir", "train.batch", "train.group")}
    settings |= {
        "data.train": tmp_path / "plain.jsonl",
        "eval.every": 1,
        "eval.limit": 2,
        "warm_start.steps": 1,
    }
    settings |= {"method": "srr1_keep", "agent.max_tokens": 2048, "train.row_tokens": 2048}
    command = ["train", "--config", str(runs.ROOT / "configs/quickstart.py"), *runs.flags(settings)]
    ours, theirs = tmp_path / "run", tmp_path / "theirs"
    release(*command, "--config.train.steps=1", "--config.retriever.url=http://127.0.0.1:1/?api_key=sesame")
    release("eval", "--checkpoint", ours, "--output", tmp_path / "eval")
    shutil.copytree(ours, theirs)
    release(*command, "--config.train.steps=3", f"--config.workdir={theirs}")
    indexes, evaluated = (
        sorted((tmp_path / "cache/indexes").iterdir()),
        runs.lines(tmp_path / "eval/episodes.jsonl"),
    )

    capsys.readouterr()
    assert cli.main(["compare", str(ours), str(tmp_path / "eval")]) == 0
    assert capsys.readouterr().out.count("RL step 1") == 2
    assert cli.main(["report", str(ours)]) == 0
    assert "sesame" not in (ours / "report.html").read_text()
    for steps in (2, 3):
        assert cli.main([*command, f"--config.train.steps={steps}"]) == 0
    assert [line["id"] for line in runs.episodes(ours)] == [line["id"] for line in runs.episodes(theirs)]
    assert [line["segments"] for line in runs.episodes(ours)] == [
        line["segments"] for line in runs.episodes(theirs)
    ]
    assert sorted((tmp_path / "cache/indexes").iterdir()) == indexes

    again = ["eval", "--checkpoint", str(theirs / "checkpoints/3"), "--output", str(tmp_path / "eval")]
    assert cli.main([*again, "--config.data.eval=builtin:test", "--config.seed=1"]) == 1
    assert cli.main([*again, "--config.data.eval=builtin:test"]) == 0
    assert runs.lines(tmp_path / "eval/format-1/episodes.jsonl") == evaluated
    assert json.loads((tmp_path / "eval/results.json").read_text())["sources"]["step"] == 3


@pytest.mark.large
@pytest.mark.parametrize(("name", "kept"), [("smol135m_builtin", "123"), ("quickstart", "3")])
def test_a_released_run_on_the_built_in_data_resumes_with_its_preset(
    release, untrained, tmp_path, capsys, name, kept
):
    settings = {"model.path": untrained["model.path"], "workdir": tmp_path / "run", "eval.limit": 2}
    settings |= {"agent.turn_tokens": 200, "train.batch": 2, "train.group": 2}
    command = ["train", "--config", name, *runs.flags(settings)]
    preset = subprocess.check_output(["git", "show", f"0303ae1:configs/{name}.py"], cwd=runs.ROOT)
    (tmp_path / "preset.py").write_bytes(preset)
    as_then = ["train", "--config", tmp_path / "preset.py", *command[3:]]
    release(*as_then, "--config.train.steps=1")
    shutil.copytree(tmp_path / "run", tmp_path / "theirs")
    release(*as_then, "--config.train.steps=3", f"--config.workdir={tmp_path / 'theirs'}")

    for steps in (2, 3):
        assert cli.main([*command, f"--config.train.steps={steps}"]) == 0
    assert "2,000 questions of builtin:train@1" in capsys.readouterr().err
    assert [step.name for step in sorted((tmp_path / "run/checkpoints").iterdir())] == list(kept)
    assert as_released(runs.episodes(tmp_path / "run")) == runs.episodes(tmp_path / "theirs")
    assert (
        cli.main(["eval", "--checkpoint", str(tmp_path / "theirs"), "--output", str(tmp_path / "eval")]) == 0
    )
    assert as_released(runs.lines(tmp_path / "eval/episodes.jsonl")) == runs.lines(
        tmp_path / "theirs/eval/episodes.jsonl"
    )
