"""What the report says of an episode, against what the agents and rewards really did."""

from collections import Counter
from itertools import groupby
from operator import itemgetter

import numpy as np
import pytest
from report_cases import ANSWER, REFINE, RIGHT, group, page_data, query, record, write_evaluation, write_run

from srr1_jax.report import write_report


def test_the_page_shows_what_was_recorded_and_works_nothing_out(tmp_path):
    line = record([query("a"), REFINE, query("b"), ANSWER])
    edited = line | {"terms": [["Luck", 0.0]], "dropped": [4]}
    first, second = page_data(write_report(write_run(tmp_path, [[line, edited]])))["episodes"]
    assert first["terms"] == [list(term) for term in line["terms"]] == [[first["fault"], 0]]
    assert (first["dropped"], second["dropped"], second["terms"]) == ([1], [4], [["Luck", 0]])


def test_a_reward_without_terms_is_shown_by_its_parts(tmp_path):
    line = record(RIGHT) | {"reward": 7.0, "terms": []}
    run = write_run(tmp_path, [[line]], settings={"reward.function": "mine.py:reward"})
    (episode,) = page_data(write_report(run))["episodes"]
    assert episode["terms"][:2] == [["From mine.py:reward", 7.0], ["format = 1", None]]


def test_a_large_run_is_sampled_evenly_and_says_so(tmp_path):
    line = record(RIGHT)
    write_run(tmp_path, [[line | {"id": str(100 * step + n)} for n in range(100)] for step in range(10)])
    write_evaluation(tmp_path / "eval", [line] * 6)
    page = write_report(tmp_path, episodes=56)
    episodes = page_data(page)["episodes"]
    assert Counter(e["split"] for e in episodes) == {"evaluation": 6, "training": 50}
    positions = [int(e["id"]) for e in episodes if e["split"] == "training"]
    assert np.abs(np.subtract(positions, np.linspace(10, 990, 50))).max() <= 20
    assert "A sample of 56 of the 1,006 episodes" in page.read_text()
    assert "A sample of" not in write_report(tmp_path, episodes=1006).read_text()


@pytest.mark.parametrize(
    ("most", "evaluation", "training"), [(1000, 198, 800), (100, 51, 48), (11, 3, 8), (7, 6, 0), (2, 3, 0)]
)
def test_a_sample_is_of_whole_groups(tmp_path, most, evaluation, training):
    """Neighbouring groups share an id here, as questions from two files may."""
    line = record(RIGHT)
    write_run(tmp_path, [group(*[line] * 8) * 10] * 20)
    write_evaluation(
        tmp_path / "eval", [each for n in range(66) for each in group(*[line] * 3, question=str(n))]
    )
    episodes = page_data(write_report(tmp_path, episodes=most))["episodes"]
    assert Counter(e["split"] for e in episodes) == Counter(evaluation=evaluation, training=training)
    for _, members in groupby(episodes, itemgetter("group")):
        (first, *_) = members = list(members)
        size, numbers = (
            8 if first["split"] == "training" else 3,
            [int(e["place"].split()[-1]) for e in members],
        )
        assert numbers == list(range(numbers[0], numbers[0] + size)) and numbers[0] % size == 1


def test_a_column_or_part_named_sample_makes_no_group(tmp_path):
    line = record(RIGHT)
    nested = line | {"metadata": {"sample": 5}, "question": '"sample": 1}'}
    grouped = [each | {"metrics": {"sample": 0}} for each in group(line, line)]
    episodes = page_data(write_report(write_run(tmp_path, [[nested, nested, *grouped]])))["episodes"]
    assert [episode["group"] for episode in episodes] == [0, 1, 2, 2]
