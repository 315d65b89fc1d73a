"""What a setting's field carries beside its default: its help, its range and its traits."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from srr1_jax.config.schema import Config

Settings = Mapping[str, Any]  # values by their dotted names, such as `train.steps`


@dataclass(frozen=True)
class Need:
    """What the other settings must be for a setting to have any effect.

    A command that sets one of the `switches` has turned the feature off on purpose, as a sweep does, and
    may leave its tuning in place.
    """

    words: str
    is_met: Callable[[Config], object]
    switches: tuple[str, ...] = ()


@dataclass(frozen=True)
class Traits:
    help: str
    low: float = -math.inf
    high: float = math.inf
    above: bool = False  # `low` itself is out of range
    needs: Need | None = None
    may_change: bool = False  # when a run resumes
    training: bool = False  # nothing but training reads it
    local: bool = False  # it belongs to one machine or one command, so a checkpoint does not bring it
    names: Literal["", "path", "paths", "url", "code", "list"] = ""
    choices: tuple[str, ...] = ()  # the built-in ones, where a user's own code may stand in their place


def setting(default: Any, help: str, *bounds: float, **traits: Any) -> Any:
    """A dataclass field. `bounds` are a number's least value and, if it has one, its greatest."""
    return field(default=default, metadata={"traits": Traits(help, *bounds, **traits)})  # type: ignore[arg-type]
