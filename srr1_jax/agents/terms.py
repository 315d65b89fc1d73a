"""A reward as a sum of terms, each with the reason for it."""

from collections.abc import Sequence

from srr1_jax.episode import Episode

Term = tuple[str, float]  # a reason, and the amount that it adds
Parts = dict[str, float | Sequence[Term]]  # "reward", its "terms", and any numbers to log beside it


def summed(*brackets: Sequence[Term]) -> Parts:
    """The reward and its terms. `summed([a], [b, c])` adds the amounts as a + (b + c)."""
    total = 0.0
    for bracket in brackets:  # not one `sum`, which would round differently
        total += sum(amount for _, amount in bracket)
    return {"reward": total, "terms": [term for bracket in brackets for term in bracket]}


def malformed(episode: Episode, fault: str = "") -> Parts:
    """The reward of an episode whose format is wrong, which is 0. `fault` says how it is wrong."""
    cause = f"{episode.limit or 'a limit'} cut the episode off" if episode.truncated else fault
    return summed([(f"F = 0: {cause or 'the format is wrong'}, so nothing else counts", 0.0)])
