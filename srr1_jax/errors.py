"""The ways of stopping that the command line reports in one line, without a traceback."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something that the user can put right. The message names the cause and, where known, the cure."""


class Interrupted(Exception):
    """`args[0]` is the signal's number, or 0 for the time limit."""


def one_line(cause: object) -> str:
    """A library's message, fit to quote in ours."""
    return " ".join(str(cause).split())


def check_finite(logprobs: Iterable[float], source: str) -> None:
    if any(map(math.isnan, logprobs)):
        raise UserError(
            f"{source} gave a log-prob that is NaN: its weights are damaged, or overflow in this model.dtype"
        )


@contextmanager
def expecting(what: str, place: object) -> Iterator[None]:
    """Valid JSON of the wrong shape is the user's to put right, like JSON that does not parse."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{place} is not {what}: {cause}") from None
