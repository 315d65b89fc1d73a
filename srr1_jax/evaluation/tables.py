"""Rows of results as terminal text, Markdown or JSON."""

import json
from collections import Counter
from collections.abc import Sequence

from srr1_jax.evaluation.measures import METRICS, is_share
from srr1_jax.run.labels import weights_label
from srr1_jax.system.json_types import JsonObject
from srr1_jax.system.tables import markdown_table, text_table

LABELS = {"run": "Run", "method": "Method", "dataset": "Data", "questions": "N"}
HEADINGS = {"em": "EM", "f1": "F1", "cover_em": "Cover-EM"}
LAST_COLUMNS = {"reward": ("Reward", 2), "searches": ("Searches", 2), "input_tokens": ("Input tokens", 0)}
FOOTNOTE = (
    "Brackets are 95% intervals. EM and F1 take the best gold alias; on every data set, "
    "F1 is 0 when the answers differ and either is yes, no or noanswer. "
    "Chinese, Japanese, Korean and Thai golds are compared by character."
)
SEEDS = "Where seeds are averaged, ± is their standard deviation, and the interval covers seeds and questions"


def cells(rows: Sequence[JsonObject]) -> list[list[str]]:
    """The heading and the rows as text. A row with `versus` holds differences, which show their sign."""
    labels = [label for label in LABELS if label in rows[0]]
    found = dict.fromkeys(["em", "f1", *(metric for row in rows for metric in row["intervals"])])
    metrics = [*(metric for metric in found if metric not in LAST_COLUMNS), *LAST_COLUMNS]
    headings = [_style(metric)[0] for metric in metrics]
    table = [[*(LABELS[label] for label in labels), *headings, "Cut off", "Weights"]]
    for row in rows:
        named = {label: str(row[label]) for label in labels}
        if "versus" in row:
            named["run"] += f" minus {row['versus']}"
        if "by" in row:
            named["dataset"] += f", {row['by']}"
        figures = [figure(row, m) if m in METRICS or m in row["intervals"] else "" for m in metrics]
        table.append([*named.values(), *figures, str(row.get("cut_off", "")), weights_label(row)])
    return table


def figure(row: JsonObject, metric: str) -> str:
    """A mean with its interval, such as `34.0 [27.5, 40.5]`."""
    _, scale, decimals = _style(metric)
    style = f"{'+' if 'versus' in row else ''}z.{decimals}f"
    mean, low, high = (format(scale * value, style) for value in (row[metric], *row["intervals"][metric]))
    spread = f" ± {scale * row['spread'][metric]:.{decimals}f}" if "spread" in row else ""
    return f"{mean}{spread} [{low}, {high}]"


def _style(metric: str) -> tuple[str, int, int]:
    """A column's heading, scale and decimals."""
    if is_share(metric):
        return HEADINGS.get(metric, metric.capitalize()), 100, 1
    heading, decimals = LAST_COLUMNS.get(metric, (metric, 3))
    return heading, 1, decimals


def limit_notes(records: Sequence[JsonObject]) -> list[str]:
    """Notes that count the episodes that each limit cut off. Such episodes still count in the scores."""
    cut = [record for record in records if "truncated" in record]
    unstarted = sum(not record["sampled_tokens"] for record in cut)
    limits = Counter(record.get("limit") or "the method" for record in cut if record["sampled_tokens"])
    notes = [
        f"{count:,} of {len(records):,} episodes were cut off by {limit}" for limit, count in limits.items()
    ]
    if unstarted:
        notes.append(f"{unstarted:,} of {len(records):,} were too long to start; raise agent.max_tokens")
    return notes


def format_table(rows: Sequence[JsonObject], style: str = "text", notes: Sequence[str] = ()) -> str:
    """The rows in a `style` of `text`, `markdown` or `json`. The first two end with the notes."""
    if style == "json":
        return json.dumps(rows, indent=2)
    table = cells(rows)
    names = sum(label in rows[0] for label in ("run", "method", "dataset"))
    text = markdown_table(table) if style == "markdown" else text_table(table, names)
    notes = [*[SEEDS] * any("seeds" in row for row in rows), *notes]
    return "\n".join([text, "", FOOTNOTE, *(f"{note}." for note in notes)])
