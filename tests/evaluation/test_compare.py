"""`compare` on evaluations whose differences are known."""

import json
import subprocess
import sys

import numpy as np
import pytest
from evaluation_cases import evaluation, paired, records

from srr1_jax import cli
from srr1_jax.evaluation import statistics
from srr1_jax.evaluation.compare import compare
from srr1_jax.system.storage import locate, write_lines

SPREAD = [0.0, 0.8] * 10


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 200)


def test_differences_are_paired_by_question_not_by_position(tmp_path):
    before = evaluation(tmp_path / "before", records(SPREAD))
    after = evaluation(tmp_path / "after", records(np.add(SPREAD, 0.1).tolist())[::-1])
    rows, notes = compare([before, after])
    assert [(row["run"], row.get("versus")) for row in rows] == [
        ("before", None),
        ("after", None),
        ("after", "before"),
    ]
    assert np.ptp(rows[0]["intervals"]["f1"]) > 0.2
    assert rows[2]["intervals"]["f1"] == pytest.approx([0.1, 0.1])
    assert not notes


def test_the_mean_difference_weighs_data_sets_alike(tmp_path):
    before = evaluation(tmp_path / "a", records([0] * 9) + records([0], dataset="small"))
    after = evaluation(tmp_path / "b", records([0] * 9) + records([1], dataset="small"))
    assert paired(compare([before, after]))["srr1", "mean"]["f1"] == 0.5


def test_a_method_pairs_with_itself_or_is_left_out(tmp_path):
    first = evaluation(tmp_path / "a", records([0.5], "rag") + records([0.25]))
    second = evaluation(tmp_path / "b", records([1]) + records([1], "ircot"))
    comparison = compare([first, second])
    assert {key: row["f1"] for key, row in paired(comparison).items()} == {("srr1", "dev"): 0.75}
    assert comparison.notes == ["a has no ircot, so that of b is not paired"]


def test_single_methods_pair_with_each_other(tmp_path):
    first = evaluation(tmp_path / "a", records([0.25], "search_r1"))
    comparison = compare([first, evaluation(tmp_path / "b", records([1]))])
    assert paired(comparison)["srr1 minus search_r1", "dev"]["f1"] == 0.75


def test_only_common_questions_pair_and_a_note_says_so(tmp_path):
    first = evaluation(tmp_path / "a", records([0, 0, 1, 1]) + records([1], dataset="extra"))
    comparison = compare([first, evaluation(tmp_path / "b", records([1, 1]))])
    (row,) = paired(comparison).values()
    assert (row["questions"], row["f1"]) == (2, 1)
    assert comparison.notes == [
        "b and a have different questions for dev (2 and 4); only the 2 in common are paired",
        "b and a have different questions for extra (0 and 1); none is paired",
    ]


def test_equal_ids_do_not_make_equal_questions(tmp_path):
    first = evaluation(tmp_path / "a", records([0, 1]))
    comparison = compare([first, evaluation(tmp_path / "b", records([0, 1], question="Where?"))])
    assert not paired(comparison)
    assert "none is paired" in comparison.notes[0]


def test_workdirs_give_their_latest_evaluation_under_distinct_names(tmp_path):
    evaluation(tmp_path / "a/run/eval/rl-000010-abcdef", records([0]))
    evaluation(tmp_path / "a/run/eval", records([0.5]))
    evaluation(tmp_path / "b/run/eval/rl-000010-abcdef", records([0]))
    evaluation(tmp_path / "b/run/eval/rl-000020-abcdef", records([0.75]))
    rows = compare([tmp_path / "a/run", tmp_path / "b/run"]).rows
    assert [(row["run"], row["f1"]) for row in rows] == [("a/run", 0.5), ("b/run", 0.75), ("b/run", 0.25)]


@pytest.mark.parametrize("style", ["text", "markdown"])
def test_tables_show_signed_differences(tmp_path, capsys, style):
    folders = [evaluation(tmp_path / name, records([f1])) for name, f1 in (("a", 0.25), ("b", 0.5))]
    assert cli.main(["compare", *folders, "--format", style]) == 0
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "b minus a" in line]
    assert "+25.0 [+25.0, +25.0]" in line
    assert line.startswith("|") == (style == "markdown")


def test_warnings_stay_out_of_the_json_and_jax_stays_unloaded(tmp_path):
    first = evaluation(tmp_path / "a", records([0]))
    second = evaluation(tmp_path / "b", records([1]), corpus="other", temperature=0, seed=1)
    program = (
        "import sys; from srr1_jax.cli import main; sys.exit(main(sys.argv[1:]) or 'jax' in sys.modules)"
    )
    command = [sys.executable, "-c", program, "compare", first, second, "--format=json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)[-1]["f1"] == 1
    assert done.stderr == "srr1: warning: b and a differ in corpus, temperature, seed\n"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("results.json", None, "holds no finished evaluation"),
        ("results.json", "{", "is damaged"),
        ("results.json", '{"rows": [{}]}', "is not an evaluation's results"),
        ("episodes.jsonl", None, "is missing"),
        ("episodes.jsonl", '{"id": "1"}', "it has no 'question'"),
    ],
)
def test_broken_folders_get_one_line(tmp_path, capsys, file, content, message):
    folders = [evaluation(tmp_path / name, records([0])) for name in "ab"]
    (tmp_path / "b" / file).unlink()
    if content:
        (tmp_path / "b" / file).write_text(content)
    assert cli.main(["compare", *folders]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_longer_run_gives_its_newest_evaluation_and_says_if_that_is_behind(tmp_path, capsys):
    evaluation(tmp_path / "run/eval", records([0]), model="run abc, rl step 2")
    evaluation(tmp_path / "run/eval/rl-000004-abcdef", records([1]), model="run abc, rl step 4")
    write_lines(locate(tmp_path / "run/metrics.jsonl"), [{"phase": "rl", "step": 5}])
    assert cli.main(["compare", str(tmp_path / "run")]) == 0
    out = capsys.readouterr().out
    assert out.splitlines()[1].endswith("RL step 4")
    assert "run: The run has reached RL step 5, which has not been evaluated." in out


@pytest.mark.parametrize(
    ("method", "changes", "named"),
    [
        ("srr1", {"prompts": {"srr1": "other"}}, "prompts"),
        ("srr1_keep", {"prompts": {"srr1_keep": "other"}}, "prompts"),
        ("srr1_keep", {"prompts": {"srr1_keep": "p"}}, None),
        ("srr1", {"code": ["srr1", "edited:reward"]}, "reward"),
        ("srr1", {"reward": {"function": "moved.py:reward"}}, None),
        ("srr1", {"scoring": 2}, "scoring"),
    ],
)
def test_other_prompts_code_and_scoring_rules_are_noticed(tmp_path, method, changes, named):
    settings = {
        "prompts": {"srr1": "p"},
        "code": ["srr1", "abc:reward"],
        "reward": {"function": "a.py:reward"},
    }
    first = evaluation(tmp_path / "a", records([0]), **settings)
    second = evaluation(tmp_path / "b", records([1], method), **settings | changes)
    assert compare([first, second]).notes == [f"b and a differ in {named}"] * bool(named)
