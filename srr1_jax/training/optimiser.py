"""The Optax optimiser: its rate at each step, and where its state lies on the mesh and on disk."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec

from srr1_jax.config import TrainConfig
from srr1_jax.errors import UserError, one_line
from srr1_jax.model.architecture import Weights


@dataclass(frozen=True)
class Optimiser:
    """A step adds `scale` times the transformation's update, so a new rate needs no new program."""

    transformation: optax.GradientTransformation
    max_grad_norm: float
    is_own: bool = False  # the user's, and not AdamW
    scale: float = field(default=1.0, compare=False)  # at the schedule's peak
    rate: float | None = field(default=None, compare=False)  # the learning rate there, if we know it

    @classmethod
    def adamw(cls, config: TrainConfig, rate: float) -> Optimiser:
        adamw = _adamw_at_rate_1(config.adam_b1, config.adam_b2, config.weight_decay)
        return cls(adamw, config.max_grad_norm, scale=rate, rate=rate)

    @classmethod
    def own(cls, config: TrainConfig, given: Any, like: Weights) -> Optimiser:
        """From a transformation, or a function of the learning rate that makes one. It is tried on `like`."""
        rate = None if hasattr(given, "update") else config.learning_rate
        try:
            made = given if rate is None else given(rate)
            jax.eval_shape(lambda weights: made.update(weights, made.init(weights), weights), like)
        except Exception as error:
            raise UserError(
                "train.optimiser must be an Optax transformation of gradients and weights, or make one from "
                f"a learning rate, but {config.optimiser} gives "
                f"{type(error).__name__}: {one_line(error):.200}"
            ) from error
        return cls(
            optax.GradientTransformation(made.init, made.update), config.max_grad_norm, True, rate=rate
        )

    def abstract_state(self, like: Weights) -> optax.OptState:
        """The state's shapes and shardings. A part with a weight's name and shape is split like it."""
        everywhere = NamedSharding(next(iter(like.values())).sharding.mesh, PartitionSpec())

        def place(path: tuple[object, ...], part: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            weights = (like.get(getattr(key, "key", "")) for key in path)
            sharding = next((w.sharding for w in weights if w and w.shape == part.shape), everywhere)
            return jax.ShapeDtypeStruct(part.shape, part.dtype, sharding=sharding)

        return jax.tree.map_with_path(place, jax.eval_shape(self.transformation.init, like))

    def to_saved(self, state: optax.OptState) -> dict[str, Any]:
        """The state as a checkpoint holds it: Adam's `count`, `mu` and `nu`, or else its arrays in order."""
        if self.is_own:
            return {f"{number:06}": part for number, part in enumerate(jax.tree.leaves(state))}
        return state[0]._asdict()  # type: ignore[index, union-attr]


def rate_schedule(shape: str, steps: int, warmup: int = 0) -> Callable[[int], float]:
    """For each step, counted from 1, the share of the peak rate that it takes. None takes 0."""
    rest = max(1, steps - warmup)
    decay = {
        "constant": optax.constant_schedule(1.0),
        "linear": optax.linear_schedule(1.0, 0.0, rest),
        "cosine": optax.cosine_decay_schedule(1.0, rest),
    }[shape]
    joined = optax.join_schedules([optax.linear_schedule(0.0, 1.0, max(1, warmup)), decay], [warmup + 1])
    return lambda step: float(joined(step))  # type: ignore[arg-type]


@cache
def _adamw_at_rate_1(b1: float, b2: float, weight_decay: float) -> optax.GradientTransformation:
    return optax.adamw(1.0, b1, b2, weight_decay=weight_decay)
