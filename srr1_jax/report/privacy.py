"""Taking paths and addresses out of a page that is to be passed on."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, get_origin

from srr1_jax.config.schema import FIELDS, TRAITS
from srr1_jax.episode import Record
from srr1_jax.evaluation.compare import Comparison, told_apart
from srr1_jax.evaluation.saved import SavedEvaluation

# Any other text in a config may name a file, a server or a project, so only these are let through.
CHOICES = tuple(key for key, field in FIELDS.items() if get_origin(field.type) is Literal)
NAMES = ("model.path", *(key for key, traits in TRAITS.items() if traits.names == "code"))


def last_part(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def short_names(paths: Iterable[str]) -> list[str]:
    return told_apart([last_part(path) for path in paths])


def public_settings(settings: Record) -> Record:
    return {
        key: last_part(value) if key in NAMES and isinstance(value, str) else value
        for key, value in settings.items()
        if key in CHOICES + NAMES or isinstance(value, int | float | None)
    }


def public_comparison(comparison: Comparison, evaluations: Sequence[SavedEvaluation]) -> Comparison:
    """A user's own method is labelled by its file, and so are data sets whose names clash.

    A breakdown is labelled by a value from a data file, so it is left out.
    """
    comparison = comparison._replace(rows=[row for row in comparison.rows if "by" not in row])
    labels = [row["method"] for each in evaluations for row in each.rows]
    labels += [source for each in evaluations for source in each.sources.get("data", {}).values()]
    shown = {row[key] for row in comparison.rows for key in ("method", "dataset")}
    paths = [label for label in dict.fromkeys(labels) if label in shown and label != last_part(label)]
    if not paths:
        return comparison
    short = dict(zip(paths, short_names(paths), strict=True))
    pattern = re.compile("|".join(map(re.escape, sorted(paths, key=len, reverse=True))))

    def shorten(text: str) -> str:
        return pattern.sub(lambda match: short[match[0]], text)

    rows = [row | {key: shorten(row[key]) for key in ("method", "dataset")} for row in comparison.rows]
    return Comparison(rows, [shorten(note) for note in comparison.notes])
