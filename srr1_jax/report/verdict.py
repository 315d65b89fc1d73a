"""The sentence at the top of the page, which says whether a run's held-out EM rose."""

from collections.abc import Sequence

from srr1_jax.episode import Record
from srr1_jax.evaluation.compare import join
from srr1_jax.evaluation.saved import SavedEvaluation
from srr1_jax.evaluation.tables import figure
from srr1_jax.report.privacy import last_part
from srr1_jax.report.runs import SavedRun
from srr1_jax.run.labels import weights_label


def overall(rows: Sequence[Record]) -> list[Record]:
    """The last row of each run and method that is no breakdown: its mean, or its only data set."""
    whole = (row for row in rows if "by" not in row and "seeds" not in row)
    return list({(row["run"], row["method"]): row for row in whole}.values())


def verdict(run: SavedRun) -> str:
    evaluation, curve = run.evaluation, run.points("eval", "em")
    if evaluation and evaluation.before and (paired := _paired(evaluation.before, evaluation, run)):
        return paired
    if len(curve) > 1:
        (first, start), (last, end) = curve[0], curve[-1]
        return (
            f"Held-out EM on the validation questions was {100 * start:.1f} at step {first} and "
            f"{100 * end:.1f} at step {last}; this change has no interval, so it may be chance."
        )
    if evaluation:
        scores = ", ".join(
            f"{figure(row, 'em')} for {last_part(row['method'])}" for row in overall(evaluation.rows)
        )
        return f"Held-out EM is {scores}{_weights(evaluation)}; no change over RL has been measured."
    if curve:
        ((step, score),) = curve
        return f"Held-out EM is {100 * score:.1f} at step {step}; no change over RL has been measured."
    return "Held-out EM has not been measured."


def _paired(before: SavedEvaluation, after: SavedEvaluation, run: SavedRun) -> str:
    """The change in the method that was trained; nothing if the two have no question in common."""
    differences = overall([row for row in join([before, after]).rows if "versus" in row])
    change = next((row for row in differences if row["method"] == run.settings.get("method")), None)
    if not (change := change or next(iter(differences), None)):
        return ""
    start, end = (
        next(f"{100 * row['em']:.1f}" for row in overall(each.rows) if row["method"] == change["method"])
        for each in (before, after)
    )
    low, high = change["intervals"]["em"]
    subject = "Held-out EM"
    if change["method"] != run.settings.get("method"):
        subject += f" for {last_part(change['method'])}"
    figures = (
        f"from {start} before RL to {end}{_weights(after)}: {figure(change, 'em')} points "
        f"on {change['questions']:,} question{'s' * (change['questions'] != 1)}"
    )
    if low <= 0 <= high:
        return f"{subject} shows no clear change, {figures}, an interval that includes 0."
    return f"{subject} {'rose' if low > 0 else 'fell'} {figures}."


def _weights(evaluation: SavedEvaluation) -> str:
    return f" at {weights_label(evaluation.sources)}" if evaluation.progress[0] else ""
