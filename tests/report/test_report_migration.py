"""Episodes that 0.1.0 saved. The file holds each beside what that release's report showed of it."""

import json
from pathlib import Path

import pytest
from report_cases import page_data, write_evaluation, write_run

from srr1_jax.report import write_report

CASES = [
    json.loads(line) for line in Path(__file__).with_name("release_0_1_0.jsonl").read_text().splitlines()
]
SAVED = [case["saved"] for case in CASES]
# Of the first, that release said only that the format is wrong.
FAULT = "F = 0: <think> comes after the results, in place of <documents_refine>, so nothing else counts"
CASES[0]["shown"]["terms"] = [[FAULT, 0]]


def shown(folder):
    return page_data(write_report(folder))["episodes"]


def test_the_report_shows_what_the_release_did(tmp_path):
    """The third case is a yes/no question, which today's rules would score otherwise."""
    episodes = shown(write_run(tmp_path, [SAVED], settings={"reward.base": 0.05}))
    for episode, case in zip(episodes, CASES, strict=True):
        assert dict(episode["terms"]) == pytest.approx(dict(case["shown"]["terms"]))
        assert episode["dropped"] == case["shown"]["dropped"]


def test_terms_that_miss_the_saved_reward_are_not_shown(tmp_path):
    malformed, other_base = shown(write_evaluation(tmp_path, SAVED[:2]))
    assert malformed["terms"] == [[FAULT, 0]] and malformed["fault"] == FAULT
    assert other_base["terms"][:2] == [["From srr1", SAVED[1]["reward"]], ["format = 1", None]]


@pytest.mark.parametrize("setting", ["method", "reward.function"])
def test_a_runs_own_code_is_not_imported(tmp_path, setting):
    (tmp_path / "own.py").write_text(f"open(r'{tmp_path}/ran', 'w')")
    name = f"{tmp_path}/own.py:own"
    line = SAVED[1] | {"method": name if setting == "method" else "srr1", "parts": {"length": 3}}
    (episode,) = shown(write_run(tmp_path / "run", [[line]], settings={setting: name}))
    assert episode["terms"] == [[f"From {name}", line["reward"]], ["length = 3", None]]
    assert not (tmp_path / "ran").exists()
