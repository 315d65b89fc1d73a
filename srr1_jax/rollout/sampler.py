"""The two jitted programs of a rollout: `prefill` reads contexts into the cache, and `decode` samples."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from srr1_jax.memory import BAND_SLOTS, Sizes
from srr1_jax.model.architecture import Architecture, Weights
from srr1_jax.model.attention import WIDE_VECTORS
from srr1_jax.model.decoder import Decoder, Part, token_logits
from srr1_jax.rollout.draw import draw
from srr1_jax.rollout.kv_cache import PAGE, KVCache, paged_attention
from srr1_jax.rollout.stops import STOPPED

STEPS = 32  # the most tokens that a slot samples between two visits to the host
PIECE = 32  # tokens in a row of a prefill
CHUNK = 1024  # keys that an accelerator attends to at a time; a CPU takes what stays in its cache


@dataclass(frozen=True)
class Sampler:
    """All that fixes the programs' shapes."""

    architecture: Architecture
    mesh: Mesh
    dtype: Any
    tokenizer_size: int
    max_tokens: int
    slots: int
    pages: int

    @classmethod
    def sized(
        cls, architecture: Architecture, mesh: Mesh, sizes: Sizes, tokenizer_size: int, max_tokens: int
    ) -> "Sampler":
        pages = -(-sizes.cache_tokens // PAGE)
        return cls(architecture, mesh, sizes.dtype, tokenizer_size, max_tokens, sizes.slots, pages)

    @property
    def on_cpu(self) -> bool:
        return self.mesh.devices.flat[0].platform == "cpu"

    @property
    def table_width(self) -> int:
        """Whole chunks of pages."""
        return -(-self.max_tokens // CHUNK) * CHUNK // PAGE

    @property
    def decode_sizes(self) -> list[int]:
        """Smaller batches serve the tail of a rollout, where the matmuls still gain from them."""
        return sorted(
            {min(self.slots, size) for size in ((1, 4, 8, 16) if self.on_cpu else (32,))} | {self.slots}
        )

    @property
    def prefill_sizes(self) -> list[int]:
        return [1, 4, 16] if self.on_cpu else [8, 64]

    def empty_pieces(self, rows: int) -> "Pieces":
        zeros: Any = partial(np.zeros, dtype=np.int32)
        return Pieces(zeros((rows, PIECE)), zeros(rows), zeros(rows), zeros((rows, self.table_width)))

    def empty_slots(self, slots: int) -> "Slots":
        shapes = [(slots,)] * 5 + [(slots, 4), (slots, self.table_width)]
        return Slots._make(
            [*(np.zeros(shape, np.int32) for shape in shapes), np.full((slots, STEPS), -1, np.int32)]
        )

    def attention(self, tables: Array, positions: Array, live: Array) -> Any:
        rows, tokens = positions.shape
        # Every row of a band is multiplied with every other's keys, which a CPU cannot hide behind its reads.
        band_rows = math.gcd(rows, 4 if tokens > 1 else 2 if self.on_cpu else BAND_SLOTS)
        chunk, at_once = (256, 1) if self.on_cpu else (CHUNK, rows // band_rows)
        return paged_attention(tables, positions, live, self.mesh, band_rows, chunk // PAGE, at_once)


class Pieces(NamedTuple):
    """Stretches of contexts to read. An unused row has length 0."""

    tokens: Int[Array, "rows piece"]
    start: Int[Array, " rows"]
    length: Int[Array, " rows"]
    tables: Int[Array, "rows pages"]


class Slots(NamedTuple):
    """Sequences being sampled. An unused or paused slot's `stop_state` is STOPPED."""

    token: Int[Array, " slots"]  # the newest, which is not in the cache yet
    position: Int[Array, " slots"]
    stop_state: Int[Array, " slots"]
    budget: Int[Array, " slots"]  # tokens that it may still sample
    drawn: Int[Array, " slots"]  # tokens that its episode has sampled so far
    episode: Int[Array, "slots 4"]  # seed, step, question, sample
    tables: Int[Array, "slots pages"]
    script: Int[Array, "slots steps"]  # where not -1, replaces the drawn token


class Drawn(NamedTuple):
    tokens: Int[Array, "slots steps"]
    logprobs: Float[Array, "slots steps"]


@partial(jax.jit, static_argnames="sampler", donate_argnames="cache", compiler_options=WIDE_VECTORS)
def prefill(sampler: Sampler, weights: Weights, cache: KVCache, pieces: Pieces) -> KVCache:
    offsets = jnp.arange(PIECE)[None]
    positions = pieces.start[:, None] + offsets
    attend = sampler.attention(pieces.tables, positions, offsets < pieces.length[:, None])
    return Decoder(sampler.architecture, weights, sampler.dtype)(
        [Part(pieces.tokens, positions, attend)], cache
    )[1]


@partial(jax.jit, static_argnames="sampler", donate_argnames="cache")
@jax.named_scope("tokens")
def decode(
    sampler: Sampler,
    weights: Weights,
    cache: KVCache,
    slots: Slots,
    stop_table: Int[Array, "states vocabulary"],
    temperature: Array,
    top_p: Array,
    pauses: Array,
) -> tuple[KVCache, Slots, Drawn]:
    """Sample for STEPS tokens, or until `pauses` slots have stopped or spent their budget."""
    decoder = Decoder(sampler.architecture, weights, sampler.dtype)
    greedy = temperature == 0
    episode_keys = jax.vmap(_episode_key)(slots.episode)

    def running(slots: Slots) -> Bool[Array, " slots"]:
        return (slots.stop_state != STOPPED) & (slots.budget > 0)

    def sample(state: tuple[Array, KVCache, Slots, Drawn]) -> tuple[Array, KVCache, Slots, Drawn]:
        step, cache, slots, drawn = state
        live, positions = running(slots), slots.position[:, None]
        attend = sampler.attention(slots.tables, positions, live[:, None])
        hidden, cache = decoder([Part(slots.token[:, None], positions, attend)], cache)
        logits = token_logits(hidden[:, 0], decoder.head(), temperature + greedy, sampler.tokenizer_size)
        keys = jax.vmap(jax.random.fold_in)(episode_keys, slots.drawn)
        token, logprobs = jax.vmap(draw, (0, 0, None, None))(keys, logits, top_p, greedy)
        token = jnp.where(slots.script[:, step] < 0, token, slots.script[:, step])
        logprob = jnp.take_along_axis(logprobs, token[:, None], 1)[:, 0]
        slots = slots._replace(
            token=token,
            position=slots.position + live,
            stop_state=jnp.where(live, stop_table[slots.stop_state, token], slots.stop_state),
            budget=slots.budget - live,
            drawn=slots.drawn + live,
        )
        drawn = Drawn(drawn.tokens.at[:, step].set(token), drawn.logprobs.at[:, step].set(logprob))
        return step + 1, cache, slots, drawn

    fewest = jnp.maximum(running(slots).sum() - pauses, 0)
    empty = Drawn(jnp.zeros_like(slots.script), jnp.zeros(slots.script.shape, jnp.float32))
    return jax.lax.while_loop(
        lambda state: (state[0] < STEPS) & (running(state[2]).sum() > fewest),
        sample,
        (jnp.int32(0), cache, slots, empty),
    )[1:]


def _episode_key(identity: Int[Array, " 4"]) -> Array:
    key = jax.random.key(0)
    for part in identity:
        key = jax.random.fold_in(key, part)
    return key
