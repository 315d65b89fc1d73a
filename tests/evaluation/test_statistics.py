"""The intervals, against their textbook values and their coverage."""

import numpy as np
import pytest
from scipy import stats

from srr1_jax.evaluation import statistics
from srr1_jax.evaluation.measures import METRICS
from srr1_jax.evaluation.statistics import differences, summarise


def scores_of(**sets):
    return {
        (name, ""): {str(n): dict.fromkeys(METRICS, value) for n, value in enumerate(values)}
        for name, values in sets.items()
    }


def test_intervals_are_those_of_a_mean_and_differences_are_paired():
    generator = np.random.default_rng(0)
    sets = {"a": generator.normal(0, size=400), "b": generator.normal(4, size=100)}
    scores = scores_of(**sets)
    a, b, mean = summarise(scores)
    assert mean["em"] == pytest.approx((a["em"] + b["em"]) / 2)
    for row, error in ((a, 400**-0.5), (mean, (1 / 400 + 1 / 100) ** 0.5 / 2)):
        assert np.diff(row["intervals"]["em"])[0] == pytest.approx(2 * 1.96 * error, rel=0.15)
    better = scores_of(**{name: values + 0.01 for name, values in sets.items()})
    assert summarise(differences(better, scores), paired=True)[-1]["intervals"]["em"] == pytest.approx(
        [0.01, 0.01]
    )


@pytest.mark.parametrize(("right", "count"), [(0, 16), (16, 16), (3, 16), (1, 1), (120, 400)])
def test_right_or_wrong_has_wilsons_interval(right, count):
    (row,) = summarise(scores_of(a=[1] * right + [0] * (count - right)))
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert row["intervals"]["em"] == row["intervals"]["f1"] == pytest.approx(list(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("values", "chances", "paired"),
    [
        ([0, 1], [0.95, 0.05], False),
        ([0, 0.5, 1], [0.9, 0.07, 0.03], False),
        ([0, 0.5, 1], [0.3, 0.4, 0.3], False),
        ([-1, 0, 1], [0.01, 0.9, 0.09], True),
    ],
)
def test_intervals_cover_on_few_questions(values, chances, paired, monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 1)
    generator, truth = np.random.default_rng(0), np.dot(values, chances)
    samples = generator.choice(values, (400, 2, 16), p=chances)
    bounds = np.array(
        [[row["intervals"]["f1"] for row in summarise(scores_of(a=a, b=b), paired)] for a, b in samples]
    )
    assert ((bounds[..., 0] <= truth) & (truth <= bounds[..., 1])).mean(0).min() > 0.9
    assert np.diff(bounds).mean() < 0.5
