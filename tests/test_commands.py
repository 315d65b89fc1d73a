"""Evaluating, asking, exporting and preparing, through the command line and the Python interface."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import runs
from hub_stand_in import serve_hub

from srr1_jax import api, cli
from srr1_jax.agents import METHODS
from srr1_jax.errors import UserError


@pytest.fixture(scope="module")
def trained(world, fluent_model, tmp_path_factory):
    """A workdir whose model folder and prompt file are gone."""
    folder = tmp_path_factory.mktemp("trained")
    model, prompt = (
        shutil.copytree(fluent_model, folder / "model"),
        shutil.copy(world["agent.prompt_file"], folder),
    )
    changes = {"model.path": model, "agent.prompt_file": prompt, "reward.function": "mishaps:reward"}
    api.train(
        None,
        world
        | changes
        | {"workdir": folder / "run", "train.steps": 1, "data.eval": world["data.train"], "eval.limit": 4},
    )
    shutil.rmtree(model)
    os.remove(prompt)
    return str(folder / "run")


def evaluate(checkpoint, output, *more):
    return cli.main(["eval", "--checkpoint", checkpoint, "--output", str(output), *more])


def test_a_checkpoint_brings_all_that_it_needs(trained, tmp_path, capsys):
    step = shutil.copytree(
        f"{trained}/checkpoints/1", tmp_path / "step", ignore=shutil.ignore_patterns("optimiser")
    )
    assert evaluate(str(step), tmp_path / "out", "--format", "json") == 0
    assert json.loads(capsys.readouterr().out)[0]["questions"] == 4
    assert runs.lines(tmp_path / "out/episodes.jsonl") == runs.lines(f"{trained}/eval/episodes.jsonl")

    assert cli.main(["ask", "--checkpoint", trained, "Alm has which river"]) == 0
    shown = re.search(
        r"<query>(\w+)</query>\n    \[1\] \1: .*<documents_refine>.*\nAnswer: (\w+)\n",
        capsys.readouterr().out,
        re.S,
    )
    with api.load(trained) as policy:
        assert policy.answer("Alm has which river") == shown[2]
        assert policy.config.reward.function == ""
        with pytest.raises(UserError, match="at most 10,000 characters"):
            policy.answer("Why " * 2501)


@pytest.mark.large
def test_the_commands_that_training_suggests_run_as_printed(fluent, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "srr1_jax.serving.server.Server.__init__", lambda self, *_: None
    )  # port 8000 may be in use
    monkeypatch.setattr("srr1_jax.serving.server.Server.close", lambda _: None)
    monkeypatch.setattr(
        "srr1_jax.serving.server.Server.run", lambda _, policy, *__: policy.answer("Which river")
    )
    fluent |= {"workdir": tmp_path / "a run", "train.steps": 1, "data.eval": fluent["data.train"]}
    assert runs.train(fluent | {"eval.limit": 2}) == 0
    suggested = capsys.readouterr().out.partition("What to run next:\n")[2].splitlines()[:4]
    commands = [shlex.split(line)[1:] for line in suggested]
    assert {words[0]: cli.main(words) for words in commands} == {"ask": 0, "eval": 0, "serve": 0, "export": 0}


def test_every_question_is_predicted_and_failures_stay_in_the_denominator(trained, tmp_path):
    rows = [
        {"question": f"Alm has which river{' river' * 300 * (n < 25)}", "answer": "Tarn"} for n in range(125)
    ]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    predictions = []
    for slots in (32, 256):
        output, flags = (
            tmp_path / str(slots),
            {"data.eval": tmp_path / "q.json", "rollout.slots": slots, "eval.limit": None},
        )
        assert evaluate(trained, output, *runs.flags(flags)) == 0
        episodes, (row,) = (
            runs.lines(output / "episodes.jsonl"),
            json.loads((output / "results.json").read_text())["rows"],
        )
        assert all(episode["truncated"] for episode in episodes[:25])
        assert row["questions"] == len(episodes) == 125
        assert row["em"] == sum(episode["em"] for episode in episodes) / 125 > 0
        predictions.append([episode["prediction"] for episode in episodes])
    assert predictions[0] == predictions[1]


def test_all_methods_on_two_data_sets(trained, world, tmp_path, capsys):
    both = (
        f"--config.data.eval={world['data.train']},{world['data.train'].replace('train.jsonl', 'test.jsonl')}"
    )
    assert (
        evaluate(
            trained, tmp_path, "--methods", ",".join(METHODS), "--limit", "2", both, "--format", "markdown"
        )
        == 0
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert [(row["method"], row["questions"]) for row in results["rows"]] == [
        (m, n) for m in METHODS for n in (2, 2, 4)
    ]
    assert {"model", "corpus", "seed", "temperature", "top_p"} <= results["settings"].keys()
    assert capsys.readouterr().out == (tmp_path / "results.md").read_text()


@pytest.mark.large
def test_an_evaluation_resumes_after_a_kill_and_is_never_overwritten(trained, tmp_path, monkeypatch, capsys):
    flags = ["--limit", "40", "--config.reward.function=mishaps:reward", "--config.reward.concurrency=1"]
    assert evaluate(trained, tmp_path / "whole", *flags) == 0
    script = "import sys; from srr1_jax import cli, evaluation; import srr1_jax.evaluation.run; "
    script += "evaluation.run.SECONDS_BETWEEN_SAVES = 0; cli.main(sys.argv[1:])"
    environment = os.environ | {
        "MISHAP": "SIGKILL 16",
        "JAX_NUM_CPU_DEVICES": "1",
        "PYTHONPATH": str(runs.ROOT / "tests"),
    }
    command = [
        sys.executable,
        "-c",
        script,
        "eval",
        "--checkpoint",
        trained,
        "--output",
        tmp_path / "killed",
        *flags,
    ]
    assert subprocess.run(command, env=environment).returncode == -signal.SIGKILL
    saved = sum(len(runs.lines(file)) for file in tmp_path.glob("killed/unfinished/*.jsonl"))
    assert saved in (14, 15)  # the next call may start before the last one's score is taken
    monkeypatch.setattr("mishaps.calls", 0)
    assert evaluate(trained, tmp_path / "killed", *flags) == 0
    assert sys.modules["mishaps"].calls == 40 - saved
    assert evaluate(trained, tmp_path / "killed", *flags, "--config.seed=1") == 1
    assert "another seed" in capsys.readouterr().err
    for name in ("episodes.jsonl", "results.json"):
        assert (tmp_path / "killed" / name).read_text() == (tmp_path / "whole" / name).read_text()


def test_the_manuals_own_agent_trains_and_is_imported_only_when_asked(fluent, tmp_path):
    code = re.search(
        r"```python\n(# my_agent\.py.*?)```", (runs.ROOT / "docs/extending.md").read_text(), re.S
    )[1]
    (tmp_path / "my_agent.py").write_text(code)
    method = {"method": f"{tmp_path}/my_agent.py:METHOD"}
    api.train(None, fluent | method | {"train.steps": 1, "reward.function": "mishaps:length_reward"})
    (line,) = runs.metrics(fluent["workdir"])
    assert (line["searches"], line["grad_norm"] > 0, line["logprob_gap_max"] < 1e-3) == (1, True, True)
    with pytest.raises(UserError, match="to import it, pass"):
        api.load(fluent["workdir"])
    with api.load(fluent["workdir"], None, method) as policy:
        assert policy.play(["Alm has which river"])[0].searches == 1


def test_credentials_do_not_go_to_a_server_that_only_a_checkpoint_names(trained, tmp_path, monkeypatch):
    step = shutil.copytree(f"{trained}/checkpoints/1", tmp_path / "step")
    run = json.loads((step / "run/metadata").read_text())
    run["config"] |= {"retriever.backend": "http", "retriever.url": "http://127.0.0.2:1"}
    (step / "run/metadata").write_text(json.dumps(run))
    monkeypatch.setenv("SRR1_SEARCH_API_KEY", "key")
    with pytest.raises(UserError, match="to send your credentials"):
        api.load(step)


def test_export_adds_the_prompt_and_a_card_and_overwrites_nothing(trained, tmp_path, capsys):
    command = ["export", "--checkpoint", trained, "--output", str(tmp_path / "out"), "--dtype", "bfloat16"]
    assert cli.main(command) == 0
    assert (tmp_path / "out/prompt.txt").read_text() == "Search.\n"
    assert "does not drop documents" in (tmp_path / "out/README.md").read_text()
    assert cli.main(command) == 1
    assert "new or empty" in capsys.readouterr().err

    corpus = json.loads(Path(trained, "config.json").read_text())["retriever"]["corpus"]
    command = (tmp_path / "out/README.md").read_text().partition("    srr1 serve ")[2].splitlines()[0]
    arguments = (
        command.replace("THIS_FOLDER", str(tmp_path / "out")).replace("YOUR_DOCUMENTS", corpus).split()
    )
    assert cli.main(["ask", *arguments, "Alm has which river"]) == 0
    assert "<documents_refine>" in capsys.readouterr().out


@pytest.mark.large
def test_after_prepare_training_needs_no_hub(fluent, tmp_path):
    model = {file.name: file.read_bytes() for file in Path(fluent["model.path"]).iterdir()}
    data = {
        name: Path(fluent[key]).read_bytes()
        for name, key in (("q.jsonl", "data.train"), ("c.jsonl", "retriever.corpus"))
    }
    fluent |= {
        "model.path": "lab/model",
        "data.train": "hf://datasets/lab/data/q.jsonl",
        "retriever.corpus": "hf://datasets/lab/data/c.jsonl",
    }
    with serve_hub(model | data) as hub:
        environment = {
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_CACHE": str(tmp_path / "hub/hub"),
            "HF_ENDPOINT": hub.url,
        }
        ((status, output),) = runs.finish(
            runs.start(["prepare", *runs.train_command(fluent)[1:]], JAX_PLATFORMS="none", **environment)
        )
        assert status == 0, output
        hub.requests.clear()
        ((status, output),) = runs.finish(
            runs.start(runs.train_command(fluent)[1:], HF_HUB_OFFLINE="1", **environment)
        )
        assert (status, hub.requests) == (0, []), output
    assert "step 2/2  reward" in output
    assert "\x1b" not in output


@pytest.mark.large
def test_eval_and_ask_find_the_programs_that_the_quickstart_compiled(random_model, tmp_path):
    def compiled_after(*command):
        ((status, output),) = runs.finish(runs.start(command, SRR1_CACHE=str(tmp_path / "cache")))
        assert status == 0, output
        return sorted(tmp_path.glob("cache/compiled/jit_decode-*"))

    settings = {"model.path": random_model, "workdir": (run := tmp_path / "run"), "eval.limit": 2}
    settings |= {"warm_start.steps": 1, "train.steps": 0}
    first = compiled_after("train", "--config=quickstart", *runs.flags(settings))
    assert first
    assert compiled_after("eval", "--checkpoint", run, "--limit=2", "--output", tmp_path / "out") == first
    assert compiled_after("ask", "--checkpoint", run, "Who?") == first
