"""What is measured on each question, from its saved episodes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from srr1_jax.agents.answers import covers_answer
from srr1_jax.agents.words import normalise
from srr1_jax.episode import Record

METRICS = ("em", "f1", "reward", "searches", "input_tokens")  # which every saved episode holds
SHARE = re.compile(r"em|f1|cover_em|(pass|majority)@\d+")

type Part = tuple[str, str]  # a data set, and either nothing or a part of it, such as `hops=2`
type Scores = dict[Part, dict[str, dict[str, float]]]  # part -> question -> metric -> value


def is_share(metric: str) -> bool:
    """Whether the metric lies between 0 and 1, and so is shown in percent."""
    return bool(SHARE.fullmatch(metric))


def scores_by_method(records: Iterable[Record]) -> dict[str, Scores]:
    """Each question's scores, under its data set and under each part that `eval.by` put it in."""
    samples: dict[tuple[str, str, str], list[Record]] = defaultdict(list)
    for record in records:
        samples[record["method"], record["dataset"], record["id"]].append(record | {"segments": None})
    found: dict[str, Scores] = defaultdict(lambda: defaultdict(dict))
    for (method, dataset, question), episodes in samples.items():
        values = question_scores(episodes)
        for part in ("", *episodes[0].get("by", ())):
            found[method][dataset, part][question] = values
    return {method: _in_order(scores) for method, scores in found.items()}


def question_scores(episodes: Sequence[Record]) -> dict[str, float]:
    """The mean of each metric over a question's samples and, if there are several, what they do together."""
    each, count = [_episode_scores(episode) for episode in episodes], len(episodes)
    means = {metric: fmean(scores[metric] for scores in each) for metric in each[0]}
    if count == 1:
        return means
    wrong = sum(not episode["em"] for episode in episodes)
    sizes = [2**power for power in range(1, (count - 1).bit_length())] + [count]
    # The chance that k of the samples, drawn without replacement, hold a right one (Chen et al. 2021).
    passes = {f"pass@{k}": 1 - math.comb(wrong, k) / math.comb(count, k) for k in sizes}
    return means | passes | {f"majority@{count}": _majority(episodes)}


def _episode_scores(episode: Record) -> dict[str, float]:
    cover = episode["em"] or covers_answer(episode.get("prediction", ""), episode["answers"])
    return {name: episode[name] for name in METRICS} | {"cover_em": cover} | episode.get("metrics", {})


def _majority(episodes: Sequence[Record]) -> float:
    """The EM of the commonest answer. Tied answers share the credit, and no answer is no vote."""
    votes = defaultdict(list)
    for episode in episodes:
        if prediction := episode["prediction"].strip():
            votes[normalise(prediction) or prediction.lower()].append(episode["em"])
    most = max(map(len, votes.values()), default=0)
    return fmean([em for voters in votes.values() if len(voters) == most for em in voters] or [0])


def _in_order(scores: Scores) -> Scores:
    """Each data set, and then its parts, with `hops=2` before `hops=10`."""
    datasets = list(dict.fromkeys(dataset for dataset, _ in scores))

    def place(part: Part) -> tuple[int, str]:
        return datasets.index(part[0]), re.sub(r"\d+", lambda digits: digits[0].zfill(20), part[1])

    return {part: scores[part] for part in sorted(scores, key=place)}
