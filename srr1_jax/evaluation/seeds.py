"""Rows for several seeds of one recipe, and for the difference between two recipes.

An interval here covers both the choice of questions and the variation between seeds.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
lazy from scipy.special import stdtrit

from srr1_jax.evaluation.measures import Scores, is_share
from srr1_jax.evaluation.statistics import MEAN, differences, shared_metrics, summarise
from srr1_jax.system.json_types import JsonObject

COUNTS = ("searches", "input_tokens")


def on_shared_questions(several: Sequence[Scores]) -> list[Scores]:
    """Each of the scores, cut down to the questions that all of them have."""
    shared = {
        part: [question for question in questions if all(question in each.get(part, ()) for each in several)]
        for part, questions in several[0].items()
    }
    return [
        {part: {q: each[part][q] for q in own} for part, own in shared.items() if own} for each in several
    ]


def over_seeds(seeds: Sequence[Scores], paired: bool = False) -> list[JsonObject]:
    """The rows of the mean. `spread` is the standard deviation of the seeds' own means."""
    if len(seeds) == 1:
        return summarise(seeds[0], paired)
    rows = summarise(_averaged(seeds), paired)
    for row in rows:
        row |= {"seeds": len(seeds), "spread": {}}
        for metric in row["intervals"]:
            means = _means(seeds, row, metric)
            row["spread"][metric] = float(means.std(ddof=1))
            _widen(row, metric, _margin([means]), paired)
    return rows


def between(ours: Sequence[Scores], theirs: Sequence[Scores], matched: bool) -> list[JsonObject]:
    """The rows of `ours` less `theirs`. If `matched`, the two lists have the same seeds in the same order."""
    if matched:
        return over_seeds([differences(*pair) for pair in zip(ours, theirs, strict=True)], paired=True)
    rows = summarise(differences(_averaged(ours), _averaged(theirs)), paired=True)
    for row in rows:
        row["seeds"] = len(ours) + len(theirs)
        for metric in row["intervals"]:
            groups = [_means(seeds, row, metric) for seeds in (ours, theirs) if len(seeds) > 1]
            _widen(row, metric, _margin(groups), paired=True)
    return rows


def _averaged(seeds: Sequence[Scores]) -> Scores:
    metrics = shared_metrics(seeds)
    return {
        part: {q: {m: fmean(seed[part][q][m] for seed in seeds) for m in metrics} for q in questions}
        for part, questions in seeds[0].items()
    }


def _means(seeds: Sequence[Scores], row: JsonObject, metric: str) -> np.ndarray:
    """Each seed's own figure for a row."""
    own = row["dataset"], row.get("by", "")
    parts = [part for part in seeds[0] if not part[1]] if own[0] == MEAN and own not in seeds[0] else [own]
    return np.array(
        [fmean(fmean(q[metric] for q in seed[part].values()) for part in parts) for seed in seeds]
    )


def _margin(groups: Sequence[np.ndarray]) -> float:
    """Half of Student's 95% interval for one group's mean, or of Welch's for the difference of two."""
    variances = np.array([means.var(ddof=1) / len(means) for means in groups])
    if not variances.sum():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / [len(means) - 1 for means in groups]).sum()
    return float(stdtrit(freedom, 0.975) * np.sqrt(variances.sum()))


def _widen(row: JsonObject, metric: str, margin: float, paired: bool) -> None:
    """Add `margin` in squares on each side, within what the metric can be."""
    bounds = row[metric] + np.hypot(np.subtract(row["intervals"][metric], row[metric]), margin) * [-1, 1]
    if is_share(metric):
        bounds = bounds.clip(-1 if paired else 0, 1)
    elif metric in COUNTS and not paired:
        bounds = bounds.clip(0)
    row["intervals"][metric] = bounds.tolist()
