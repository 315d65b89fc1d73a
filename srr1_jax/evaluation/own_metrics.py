"""`eval.metrics`: a user's own functions of a finished episode, as further columns."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait

from srr1_jax.episode import Episode, Question, Record
from srr1_jax.errors import UserError
from srr1_jax.evaluation.measures import METRICS, is_share
from srr1_jax.run.registry import Registry
from srr1_jax.system.calls import CallPool
from srr1_jax.system.interrupts import check_signals

# What a row of results holds beside its metrics.
TAKEN = {
    *("run", "versus", "method", "dataset", "by", "phase", "step"),
    *("questions", "cut_off", "intervals", "seeds", "spread"),
}


class SavedEpisode(Episode):
    """An episode without its token ids, which still knows how many it had."""

    sampled_tokens = input_tokens = 0

    def __init__(self, record: Record, question: Question) -> None:
        super().__init__(**vars(Episode.from_record(record)))
        self.question = question
        self.sampled_tokens, self.input_tokens = record["sampled_tokens"], record["input_tokens"]


class OwnMetrics:
    """Each function takes an episode and its prediction, and gives a number or a mapping of them."""

    def __init__(self, names: Sequence[str], registry: Registry, calls: CallPool) -> None:
        self._functions: dict[str, Callable[[Episode, str], object]] = {}
        self._calls = calls
        for name in names:
            self._functions[name] = function = registry.load(name, "eval.metrics")
            if not callable(function):
                raise UserError(f"eval.metrics: {name} must be a function, not {type(function).__name__}")
        self.identity = [registry.identity(name) for name in self._functions]

    def measure(self, records: Sequence[Record], questions: Iterable[Question]) -> list[dict[str, float]]:
        """The columns of each saved episode."""
        calls = [self._start(*pair) for pair in zip(records, questions, strict=True)]
        try:
            measured = [_columns(own) for own in calls]
        finally:
            for call in (call for own in calls for call in own.values()):
                call.cancel()
        if names := {name for columns in measured for name in columns.keys() ^ measured[0].keys()}:
            raise UserError(f"eval.metrics: only some of the episodes got {', '.join(sorted(names))}")
        return measured

    def _start(self, record: Record, question: Question) -> dict[str, Future[object]]:
        arguments = SavedEpisode(record, question), record["prediction"]
        return {
            name: self._calls.submit(f"the metric {name} for question {record['id']}", function, *arguments)
            for name, function in self._functions.items()
        }


def _columns(calls: Mapping[str, Future[object]]) -> dict[str, float]:
    columns: dict[str, float] = {}
    for name, call in calls.items():
        while not wait([call], timeout=0.1).done:
            check_signals()
        for column, value in _numbers(name, call.result()).items():
            if column in {*columns, *METRICS, *TAKEN} or is_share(column):
                raise UserError(f"eval.metrics: there is a column {column} already; rename that of {name}")
            columns[column] = value
    return columns


def _numbers(name: str, result: object) -> dict[str, float]:
    named: Record = dict(result) if isinstance(result, Mapping) else {name.rpartition(":")[2]: result}
    try:
        if all(map(math.isfinite, named.values())):
            return {str(column): float(value) for column, value in named.items()}
    except TypeError:
        pass
    raise UserError(f"the metric {name} must give a finite number or a mapping of them, not {result!r:.200}")
