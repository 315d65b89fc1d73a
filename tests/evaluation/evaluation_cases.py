"""Saved evaluations whose scores are known."""

from srr1_jax.evaluation import statistics
from srr1_jax.evaluation.measures import scores_by_method
from srr1_jax.system.storage import locate, write_json, write_lines


def records(f1s, method="srr1", dataset="dev", question="Who?"):
    shared = {"method": method, "dataset": dataset, "question": question, "answers": ["x"]}
    measures = {"em": 0, "reward": 0.1, "searches": 2, "input_tokens": 100}
    return [shared | measures | {"id": str(index), "f1": f1} for index, f1 in enumerate(f1s)]


def evaluation(folder, lines, sources=(), **settings):
    scores = scores_by_method(lines)
    rows = [{"method": m} | row for m in scores for row in statistics.summarise(scores[m])]
    settings = {"corpus": "abc", "seed": 0, "temperature": 0.7} | settings
    write_json(
        locate(folder) / "results.json", {"rows": rows, "settings": settings, "sources": dict(sources)}
    )
    write_lines(locate(folder) / "episodes.jsonl", lines)
    return str(folder)


def paired(comparison):
    return {(row["method"], row["dataset"]): row for row in comparison.rows if "versus" in row}
