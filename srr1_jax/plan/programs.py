"""A run's jitted programs, each with arguments that have shapes but no values."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from srr1_jax.config import Config
from srr1_jax.model.architecture import Architecture, Weights
from srr1_jax.model.layout import abstract_weights, only, sampler_weights, working_weights
from srr1_jax.model.sharding import ROW_AXES, mesh_rows
from srr1_jax.model.sizes import Sizes, round_row
from srr1_jax.platform import Platform
from srr1_jax.rollout.sampler import SamplerPrograms
from srr1_jax.rollout.stops import STATES
from srr1_jax.training.loss import LossInputs
from srr1_jax.training.optimiser import Optimiser
from srr1_jax.training.step import UpdatePrograms
from srr1_jax.training.tree import Rows

SCALAR = jax.ShapeDtypeStruct((), np.float32)


class Program(NamedTuple):
    name: str
    phase: str  # rollout or update
    function: Any
    arguments: tuple


class Programs:
    """A program is named by a tuple of a method's name and its arguments, such as `("decode", 256)`."""

    def __init__(
        self,
        config: Config,
        model: Architecture,
        platform: Platform,
        sizes: Sizes,
        mesh: Mesh | AbstractMesh,
        replica: Mesh | AbstractMesh,
    ) -> None:
        # With no tokenizer to ask, take the costlier case, in which some logits are masked.
        tokenizer_size = model.vocabulary - 1
        self.config, self.model, self.sizes = config, model, sizes
        self.sampler = SamplerPrograms(
            model, platform, replica, sizes, tokenizer_size, config.agent.max_tokens
        )
        self.update = UpdatePrograms(model, platform, mesh, sizes, tokenizer_size, config.loss)

    def __getitem__(self, key: tuple) -> Program:
        return getattr(self, f"_{key[0]}")(*key[1:])

    def largest(self) -> list[tuple]:
        """Those that set the peak of memory."""
        usual, config = self.sizes.row_tokens, self.config
        longest = max(usual, round_row(config.agent.max_tokens, usual))
        return [
            ("prefill", max(self.sampler.platform.prefill_sizes)),
            ("decode", self.sizes.slots),
            *([("score", longest)] if config.loss.beta or config.train.updates > 1 else []),
            *(("accumulate", tokens, tokens) for tokens in sorted({usual, longest})),
            ("apply",),
        ]

    def _prefill(self, rows: int) -> Program:
        sampler, (*held, stops) = self.sampler, self._sampler_arguments()
        riders = sampler.empty_slots(sampler.riders(rows)) if sampler.platform.mixes else None
        arguments = *held, sampler.empty_pieces(rows), riders, stops
        return Program(
            f"prefill, {rows * sampler.platform.piece} tokens", "rollout", sampler.prefill, arguments
        )

    def _decode(self, slots: int) -> Program:
        *held, stops = self._sampler_arguments()
        arguments = *held, self.sampler.empty_slots(slots), stops, np.int32(1), np.int32(1)
        return Program(f"decode, {slots} slots", "rollout", self.sampler.decode, arguments)

    def _score(self, tokens: int) -> Program:
        # The float32 policy is scored only for a batch's later updates; otherwise just the reference is.
        weights = self._weights(np.float32 if self.config.train.updates > 1 else self.sizes.dtype)
        arguments = weights, self._micro_batch(Rows, np.int32, tokens), SCALAR
        return Program(f"score, {tokens} tokens", "update", self.update.score, arguments)

    def _accumulate(self, tokens: int, live: int) -> Program:
        batch = self._micro_batch(Rows, np.int32, tokens), self._micro_batch(LossInputs, np.float32, tokens)
        arguments = self._weights(np.float32), self._trained(np.float32), *batch, SCALAR, live
        return Program(f"accumulate, {tokens} tokens", "update", self.update.accumulate, arguments)

    def _apply(self) -> Program:
        trained, adamw = self._trained(np.float32), Optimiser.adamw(self.config.train, 1.0)
        arguments = trained, adamw.abstract_state(trained), trained, SCALAR, adamw
        return Program("apply", "update", self.update.apply, arguments)

    def _sampler_arguments(self) -> tuple[Weights, tuple, jax.ShapeDtypeStruct]:
        sampler = self.sampler
        stops = _placed((STATES, sampler.tokenizer_size), np.uint8, sampler.mesh, PartitionSpec())
        return (
            sampler_weights(self.model, sampler.platform, sampler.mesh, self.sizes.dtype),
            sampler.attention.abstract_cache(self.model.layers, sampler.pages),
            stops,
        )

    def _trained(self, dtype: DTypeLike) -> Weights:
        return only(abstract_weights(self.model, self.update.mesh, dtype), self.model, trained=True)

    def _weights(self, stored_as: DTypeLike) -> Weights:
        working = working_weights(self.model, self.update.mesh, self.sizes.dtype, whole=self.sizes.whole)
        return working if self.sizes.whole else working | self._trained(stored_as)

    def _micro_batch(self, kind: Any, dtype: DTypeLike, tokens: int) -> Any:
        mesh = self.update.mesh
        return kind(
            *[_placed((mesh_rows(mesh), tokens), dtype, mesh, PartitionSpec(ROW_AXES))] * len(kind._fields)
        )


def _placed(
    shape: tuple[int, ...], dtype: DTypeLike, mesh: Mesh | AbstractMesh, spec: PartitionSpec
) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
