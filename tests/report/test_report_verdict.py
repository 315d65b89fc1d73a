"""The sentence that says whether held-out EM rose. The intervals are Bonett and Price's."""

import re

import pytest
from report_cases import scored, write_evaluation, write_run

from srr1_jax.report import write_report


def headline(*folders):
    return re.findall(r'class="headline">(.*?)<', write_report(folders).read_text(encoding="utf-8"))


def curve(*scores):
    return [{"phase": "eval", "step": 10 * number, "em": em} for number, em in enumerate(scores)]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (
            4,
            14,
            "rose from 20.0 before RL to 70.0 at RL step 30: +50.0 [+21.1, +69.8] points on 20 questions.",
        ),
        (
            14,
            4,
            "fell from 70.0 before RL to 20.0 at RL step 30: -50.0 [-69.8, -21.1] points on 20 questions.",
        ),
        (
            4,
            6,
            "shows no clear change, from 20.0 before RL to 30.0 at RL step 30: +10.0 [-8.3, +26.5] points "
            "on 20 questions, an interval that includes 0.",
        ),
    ],
)
def test_only_an_interval_without_0_is_a_rise_or_a_fall(tmp_path, before, after, expected):
    """The validation curve, another method and the last breakdown all say otherwise."""

    def lines(right):
        own = [line | {"by": [f"late={int(line['id']) > 17}"]} for line in scored(right, 20)]
        return [line | {"method": "srr1_keep"} for line in scored(20 - right, 20)] + own

    write_evaluation(write_run(tmp_path, metrics=curve(1, 0)) / "eval", lines(after), before=lines(before))
    assert headline(tmp_path) == [f"Held-out EM {expected}"]


def test_without_a_paired_difference_no_rise_is_claimed(tmp_path):
    folders = [
        write_run(tmp_path / "curve", metrics=curve(0.1, 0.9, 0.25)),
        write_run(tmp_path / "point", metrics=curve(0.1)),
        write_evaluation(tmp_path / "folder", scored(0, 16), phase="warm_start", step=5),
        write_run(tmp_path / "nothing"),
    ]
    assert headline(*folders) == [
        "Held-out EM on the validation questions was 10.0 at step 0 and 25.0 at step 20; "
        "this change has no interval, so it may be chance.",
        "Held-out EM is 10.0 at step 0; no change over RL has been measured.",
        "Held-out EM is 0.0 [0.0, 19.4] for srr1 at warm start step 5; no change over RL has been measured.",
        "Held-out EM has not been measured.",
    ]
