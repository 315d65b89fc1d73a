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
    assert runs.lines(tmp_path / "eval/episodes.jsonl") == runs.lines(ours / "eval/episodes.jsonl")
    assert cli.main(["export", "--checkpoint", str(ours), "--output", str(tmp_path / "export")]) == 0
    np.testing.assert_equal(tensors(tmp_path / "export"), tensors(tmp_path / "their-export"))

    evaluations = sorted((ours / "eval").iterdir())
    settings["agent.turn_tokens"] = 1024  # as the paper's presets have changed
    for steps in (1, 2, 3):  # the second resume finds a folder of today's format
        assert runs.train(settings | {"train.steps": steps}) == 0
        assert json.loads((ours / "config.json").read_text())["loss"]["kl_share"] == 1
        assert steps > 1 or sorted((ours / "eval").iterdir()) == evaluations
    assert runs.episodes(ours) == runs.episodes(theirs)
    for one, other in zip(runs.metrics(ours), runs.metrics(theirs), strict=True):
        for name in ("loss", "grad_norm", "kl", "entropy"):
            assert one[name] == pytest.approx(other[name], rel=1e-3, abs=1e-6)
    expected = runs.weights(theirs)
    for name, weight in runs.weights(ours).items():
        np.testing.assert_allclose(weight, expected[name], rtol=0, atol=1e-5)
