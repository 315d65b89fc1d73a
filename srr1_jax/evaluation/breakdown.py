"""`eval.by`: the parts of a data set to which each question belongs."""

import json
from collections.abc import Mapping, Sequence

from srr1_jax.data.rows import field_name
from srr1_jax.episode import Question
from srr1_jax.errors import UserError
from srr1_jax.system.progress import say

HOPS, MISSING = "hops", "(none)"
MOST_VALUES = 200


def parts_by_question(
    data: Mapping[str, Sequence[Question]], columns: Sequence[str]
) -> dict[tuple[str, str], list[str]]:
    """Labels such as `hops=2`, by data set and question id. A set without a column is not split by it."""
    parts: dict[tuple[str, str], list[str]] = {}
    for column in dict.fromkeys(columns):
        values = {name: [_value(question, column) for question in each] for name, each in data.items()}
        having = [name for name, each in values.items() if set(each) != {MISSING}]
        if data and not having and column == HOPS:  # which a preset asks for, whatever data it is given
            say("eval.by: no question has a decomposition or a column hops, so there are no rows for that.")
        elif data and not having:
            raise UserError(f"eval.by: no question has a column {column}; they have {_columns(data)}")
        for name in having:
            if (count := len(set(values[name]))) > MOST_VALUES:
                raise UserError(
                    f"eval.by: {column} has {count:,} values in {name}; the limit is {MOST_VALUES}"
                )
            for question, value in zip(data[name], values[name], strict=True):
                parts.setdefault((name, question.id), []).append(f"{column}={value}")
    return parts


def _value(question: Question, column: str) -> str:
    value = _field(question.metadata, column)
    if value is None and field_name(column) == HOPS:
        value = len(question.hops) or None
    if value is None or value == "":
        return MISSING
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _field(fields: object, name: str) -> object:
    """`a.b` is the field of that name or, without one, `b` within `a`."""
    if not isinstance(fields, Mapping):
        return None
    written = next((key for key in fields if field_name(key) == field_name(name)), name)
    outer, dot, inner = name.partition(".")
    return _field(_field(fields, outer), inner) if dot and written not in fields else fields.get(written)


def _columns(data: Mapping[str, Sequence[Question]]) -> str:
    names: set[str] = set()
    for question in (question for each in data.values() for question in each):
        names.update([HOPS] * bool(question.hops))
        for name, value in question.metadata.items():
            names.update([f"{name}.{inner}" for inner in value] if isinstance(value, Mapping) else [name])
    return ", ".join(sorted(names)[:30]) or "none"
