"""Giving an episode that 0.1.0 saved the `terms` and `dropped` that later versions record."""

import math
from itertools import pairwise

from srr1_jax.agents import research, scores, search_r1, srr1
from srr1_jax.config import RewardConfig
from srr1_jax.episode import Episode, Record

WEIGHTS = ("base", "retrieval", "refine", "count", "count_start")


def migrated(record: Record, settings: Record) -> Record:
    """`record` with both keys. `settings` are those of its run or evaluation, under their dotted names."""
    if "terms" in record:
        return record
    episode = Episode.from_record(record)
    again = _built_in_reward(episode, record, settings)
    agrees = again and math.isclose(again["reward"], record["reward"], abs_tol=scores.TOLERANCE)
    return {"terms": again["terms"] if agrees else [], "dropped": _dropped(episode)} | record


def _built_in_reward(episode: Episode, record: Record, settings: Record) -> Record:
    """The reward's formula on the saved F, D, R, EM and F1, since today's rules may judge the text otherwise.

    It is empty for a user's own reward, whose code is never imported.
    """
    function, parts, f1 = settings.get("reward.function"), record["parts"], record["f1"]
    if ":" in (function or episode.method):
        return {}
    weights = RewardConfig(**{name: settings[f"reward.{name}"] for name in WEIGHTS})
    match function or episode.method:
        case "srr1" | "srr1_keep":
            return srr1.formula(episode, parts, f1, weights, settings["agent.max_searches"])
        case "search_r1":
            return search_r1.formula(episode, parts["format"], record["em"])
        case "research":
            return research.formula(episode, parts["format"], f1, weights)
    return scores.f1_formula(episode, parts["format"], f1, weights)


def _dropped(episode: Episode) -> list[int] | None:
    """What a built-in method dropped follows from its text. Of a user's own, that is unknown."""
    if ":" in episode.method:
        return None
    if episode.method == "iter_retgen":  # a reply sees only the search just before it
        pairs = enumerate(pairwise(segment.source for segment in episode.segments))
        return [index for index, pair in pairs if pair == ("retriever", "policy")][:-1]
    return _refined_searches(episode) if episode.method == "srr1" else []


def _refined_searches(episode: Episode) -> list[int]:
    """The searches that `srr1` dropped: the newest one whenever a refinement closed."""
    dropped: set[int] = set()
    newest: set[int] = set()
    for index, segment in enumerate(episode.segments):
        if segment.source == "retriever":
            newest = {index}
        elif segment.source == "policy" and segment.text.rstrip().endswith("</documents_refine>"):
            dropped |= newest
    return sorted(dropped)
