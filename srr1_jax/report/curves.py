"""Which metrics are drawn, and their points."""

from collections.abc import Sequence
from typing import NamedTuple

from srr1_jax.episode import Record
from srr1_jax.report.runs import SavedRun


class Curve(NamedTuple):
    phase: str
    metric: str
    title: str
    meaning: str
    percent: bool = False


CURVES = (
    Curve("eval", "em", "Held-out EM", "of the validation questions, by RL step", percent=True),
    Curve("rl", "em", "Training EM", "of the sampled answers", percent=True),
    Curve("rl", "reward", "Reward", "mean over a step's episodes"),
    Curve("rl", "format", "F: format", "episodes that are well formed", percent=True),
    Curve("rl", "retrieved", "D: retrieved", "the last search found an answer", percent=True),
    Curve("rl", "refined", "R: refined", "its refinement holds an answer", percent=True),
    Curve("rl", "f1", "Training F1", "of the sampled answers", percent=True),
    Curve("rl", "sampled_tokens", "Response length", "sampled tokens an episode"),
    Curve("rl", "searches", "Searches", "served an episode"),
    Curve("rl", "refinement_ratio", "Refinement length", "over documents length; 1 is a paste"),
    Curve("rl", "kl", "KL", "from the reference, per token"),
    Curve("rl", "entropy", "Entropy", "nats per sampled token"),
    Curve("rl", "equal_groups", "Equal-reward groups", "these have no advantage", percent=True),
    Curve("eval", "f1", "Held-out F1", "by RL step", percent=True),
    Curve("eval", "reward", "Held-out reward", "by RL step"),
    Curve("warm_start", "loss", "Warm-start loss", "by warm-start step"),
)


def charts(runs: Sequence[SavedRun]) -> list[Record]:
    """The curves that any run has, each with a list of points for every run."""
    drawn = (c._asdict() | {"series": [run.points(c.phase, c.metric) for run in runs]} for c in CURVES)
    return [chart for chart in drawn if any(chart["series"])]
