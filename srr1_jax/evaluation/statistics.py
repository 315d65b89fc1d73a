"""Means with 95% intervals. A mean over data sets weighs each set alike, as the paper's does."""

from collections.abc import Iterable

import numpy as np

from srr1_jax.evaluation.measures import Scores, is_share
from srr1_jax.system.json_types import JsonObject

MEAN = "mean"
RESAMPLES = 2000
Z = 1.959964


def summarise(scores: Scores, paired: bool = False) -> list[JsonObject]:
    """A row for each data set, for each of its parts and, if there are several sets, for their mean.

    A row has the mean of each metric, and its interval under `intervals`. `paired` marks differences.
    """
    metrics = shared_metrics([scores])
    rows, means, margins, count = [], [], [], 0
    for (dataset, part), by_question in scores.items():
        values = np.array([[by_question[q][m] for m in metrics] for q in sorted(by_question)], np.float64)
        intervals = _intervals(values, metrics, paired)
        labels = {"dataset": dataset} | ({"by": part} if part else {}) | {"questions": len(values)}
        rows.append(labels | _figures(metrics, values.mean(0), intervals))
        if not part:
            means.append(values.mean(0))
            margins.append(intervals - means[-1][:, None])
            count += len(values)
    if len(means) > 1:
        # The sets are independent, so their margins on each side add in squares.
        mean, margin = np.mean(means, 0), np.linalg.norm(margins, axis=0) / len(means)
        intervals = mean[:, None] + margin * np.array([[-1, 1]])
        rows.append({"dataset": MEAN, "questions": count} | _figures(metrics, mean, intervals))
    return rows


def shared_metrics(several: Iterable[Scores]) -> list[str]:
    """The metrics that every question has."""
    questions = [each for scores in several for part in scores.values() for each in part.values()]
    return [name for name in questions[0] if all(name in each for each in questions)] if questions else []


def differences(scores: Scores, baseline: Scores) -> Scores:
    """Each question's scores less the baseline's for the same question, for paired intervals."""
    metrics = shared_metrics([scores, baseline])
    return {
        part: {q: {m: ours[m] - baseline[part][q][m] for m in metrics} for q, ours in by_question.items()}
        for part, by_question in scores.items()
    }


def _intervals(values: np.ndarray, metrics: list[str], paired: bool) -> np.ndarray:
    intervals = _bootstrap(values)
    # A bootstrap sees no doubt where all questions score alike, as 0 of 16 do.
    for column, shares in enumerate(values.T):
        if is_share(metrics[column]) and paired and np.isin(shares, (-1, 0, 1)).all():
            intervals[column] = _bonett_price(shares)
        elif is_share(metrics[column]) and not paired and ((shares >= 0) & (shares <= 1)).all():
            intervals[column] = _wilson(shares)
    return intervals


def _bootstrap(values: np.ndarray) -> np.ndarray:
    count, generator = len(values), np.random.default_rng(0)
    draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))
    return np.percentile(np.array([times @ values for times in draws]) / count, [2.5, 97.5], axis=0).T


def _wilson(shares: np.ndarray) -> tuple[float, float]:
    """Wilson's interval. Part credit varies less than right or wrong, and so counts as more questions."""
    mean, count = shares.mean(), len(shares)
    dispersion = shares.var() / (mean * (1 - mean)) if 0 < mean < 1 else 1
    weight = Z**2 * (count * dispersion + Z**2) / (count + Z**2) / count
    margin = np.sqrt(weight * mean * (1 - mean) + weight**2 / 4)
    low, high = ((mean + weight / 2 + sign * margin) / (1 + weight) for sign in (-1, 1))
    return np.clip(low, 0, mean), np.clip(high, mean, 1)


def _bonett_price(changes: np.ndarray) -> tuple[float, float]:
    """The normal interval of paired outcomes, with one more question won and one more lost."""
    padded = np.append(changes, (-1, 1))
    margin = Z * padded.std() / np.sqrt(len(padded))
    return max(-1, padded.mean() - margin), min(1, padded.mean() + margin)


def _figures(metrics: list[str], means: np.ndarray, intervals: np.ndarray) -> JsonObject:
    bounds = dict(zip(metrics, intervals.tolist(), strict=True))
    return dict(zip(metrics, means.tolist(), strict=True)) | {"intervals": bounds}
