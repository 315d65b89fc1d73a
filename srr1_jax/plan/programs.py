"""A run's jitted programs at their largest shapes, traced with no weights."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from srr1_jax.config import Config
from srr1_jax.memory import Sizes, round_row
from srr1_jax.model.architecture import Architecture
from srr1_jax.model.sharding import ROW_AXES, make_mesh, mesh_rows, replica_meshes
from srr1_jax.model.weights import abstract_weights
from srr1_jax.rollout.kv_cache import abstract_cache
from srr1_jax.rollout.layout import sampler_weights
from srr1_jax.rollout.sampler import Sampler, decode, prefill
from srr1_jax.rollout.stops import STATES
from srr1_jax.training.learner import abstract_optimiser
from srr1_jax.training.loss import Signals
from srr1_jax.training.step import Trainer, accumulate, apply, score
from srr1_jax.training.tree import Rows

SCALAR = jax.ShapeDtypeStruct((), np.float32)


class Program(NamedTuple):
    name: str
    phase: str  # rollout or update
    function: Any
    arguments: tuple


def programs(config: Config, model: Architecture, sizes: Sizes, devices: Sequence[Any]) -> list[Program]:
    mesh = make_mesh(config.mesh, model, devices)
    local = [device for device in mesh.devices.flat if device.process_index == devices[0].process_index]
    replica = replica_meshes(config.rollout.tensor, model, local)[0]
    # With no tokenizer to ask, take the costlier case, in which some logits are masked.
    tokenizer_size = model.vocabulary - 1
    return [
        *_rollout(Sampler.sized(model, replica, sizes, tokenizer_size, config.agent.max_tokens)),
        *_update(Trainer.sized(model, mesh, sizes, tokenizer_size, config.loss), config, sizes),
    ]


def _rollout(sampler: Sampler) -> Iterator[Program]:
    model, mesh, dtype = sampler.architecture, sampler.mesh, sampler.dtype
    held = sampler, sampler_weights(model, mesh, dtype), abstract_cache(model, sampler.pages, dtype, mesh)
    for pieces in map(sampler.empty_pieces, sampler.prefill_sizes):
        yield Program(f"prefill, {pieces.tokens.size} tokens", "rollout", prefill, (*held, pieces))
    stops = _placed((STATES, sampler.tokenizer_size), np.uint8, mesh, PartitionSpec())
    for size in sampler.decode_sizes:
        inputs = sampler.empty_slots(size), stops, SCALAR, SCALAR, np.int32(1)
        yield Program(f"decode, {size} slots", "rollout", decode, (*held, *inputs))


def _update(trainer: Trainer, config: Config, sizes: Sizes) -> Iterator[Program]:
    model, mesh = trainer.architecture, trainer.mesh
    trained = abstract_weights(model, mesh, np.float32, trained=True)
    frozen = abstract_weights(model, mesh, sizes.dtype, trained=False)

    def micro_batch(kind: Any, dtype: Any, tokens: int) -> Any:
        field = _placed((mesh_rows(mesh), tokens), dtype, mesh, PartitionSpec(ROW_AXES))
        return kind(*[field] * len(kind._fields))

    longest = max(sizes.row_tokens, round_row(config.agent.max_tokens, sizes.row_tokens))
    if config.loss.beta or config.train.updates > 1:
        # The float32 policy is scored only for a batch's later updates; otherwise just the reference is.
        scored = abstract_weights(
            model, mesh, np.float32 if config.train.updates > 1 else sizes.dtype, trained=True
        )
        for tokens in sorted({sizes.row_tokens, longest}):
            rows = micro_batch(Rows, np.int32, tokens)
            yield Program(
                f"score, {tokens} tokens", "update", score, (trainer, frozen | scored, rows, SCALAR)
            )
    for tokens in sorted({sizes.row_tokens, longest}):
        batch = micro_batch(Rows, np.int32, tokens), micro_batch(Signals, np.float32, tokens)
        arguments = trainer, tokens, trained, frozen, trained, *batch, SCALAR
        yield Program(f"accumulate, {tokens} tokens", "update", accumulate, arguments)
    optimiser = abstract_optimiser(trained, mesh)
    yield Program("apply", "update", apply, (trainer, config.train, trained, optimiser, trained, SCALAR))


def _placed(shape: tuple[int, ...], dtype: Any, mesh: Mesh, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))
