"""The two jitted programs of a rollout: `prefill` reads contexts into the cache, and `decode` samples.

A slot is a place in the batch of sequences being sampled, and a piece is a stretch of a context that fills
one row of a prefill. A rider is a slot that samples a token inside a prefill, so as not to wait for it.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt8

from srr1_jax.model.architecture import Architecture, Weights
from srr1_jax.model.attention import Attention, Cache, Sequences, overlay
from srr1_jax.model.decoder import Decoder
from srr1_jax.model.kernels import PAGE
from srr1_jax.model.layers import Layer, rotation_at
from srr1_jax.model.sharding import HostOrDevice, zeros_like
from srr1_jax.model.sizes import Sizes
from srr1_jax.platform import Platform, program
from srr1_jax.rollout.draw import draw
from srr1_jax.rollout.stops import STOPPED

STEPS = 32  # the most tokens that a slot samples between two visits to the host
TABLE_UNIT = 1024  # tokens; a page table holds whole chunks of any kernel
Stops = UInt8[HostOrDevice, "states ids"]  # the table of a `StopTable`


class Pieces(NamedTuple):
    """A batch for `prefill`, with one piece in each row. An unused row has length 0."""

    tokens: Int[HostOrDevice, "rows piece"]
    start: Int[HostOrDevice, " rows"]  # the position of its first token
    length: Int[HostOrDevice, " rows"]
    tables: Int[HostOrDevice, "rows pages"]  # the cache's pages that hold its sequence, in order


class Slots(NamedTuple):
    """A batch for `decode`. An unused or paused slot's `stop_state` is STOPPED."""

    token: Int[HostOrDevice, " slots"]  # the newest, which is not in the cache yet
    position: Int[HostOrDevice, " slots"]
    stop_state: Int[HostOrDevice, " slots"]  # its state in the `StopTable`
    budget: Int[HostOrDevice, " slots"]  # tokens that it may still sample
    drawn: Int[HostOrDevice, " slots"]  # tokens that its episode has sampled so far
    episode: Int[HostOrDevice, "slots 4"]  # seed, step, question, sample
    tables: Int[HostOrDevice, "slots pages"]
    script: Int[HostOrDevice, "slots steps"]  # where not -1, replaces the drawn token, to replay an episode
    temperature: Float[HostOrDevice, " slots"]  # 0 is greedy
    top_p: Float[HostOrDevice, " slots"]

    def running(self) -> Bool[HostOrDevice, " slots"]:
        return (self.stop_state != STOPPED) & (self.budget > 0)

    def sequences(self) -> Sequences:
        return Sequences(self.tables, self.position[:, None], self.running()[:, None])


class Drawn(NamedTuple):
    """What a call sampled, and the state in which it left each slot."""

    tokens: Int[Array, "slots steps"]
    logprobs: Float[Array, "slots steps"]
    stop_state: Int[HostOrDevice, " slots"]
    budget: Int[HostOrDevice, " slots"]


@dataclass(frozen=True)
class SamplerPrograms:
    """The programs of one replica, or copy of the model. Their shapes follow from these fields alone."""

    architecture: Architecture
    platform: Platform
    mesh: Mesh | AbstractMesh
    sizes: Sizes
    tokenizer_size: int
    max_tokens: int

    @property
    def slots(self) -> int:
        return self.sizes.slots

    @property
    def pages(self) -> int:
        return -(-self.sizes.cache_tokens // PAGE)

    @property
    def decode_sizes(self) -> list[int]:
        """The numbers of slots that `decode` compiles for. Smaller ones are faster when few are running."""
        return sorted({min(self.slots, size) for size in self.platform.decode_sizes} | {self.slots})

    @property
    def attention(self) -> Attention:
        return Attention(self.platform, self.mesh, self.architecture.attention_heads(self.sizes.dtype))

    def riders(self, rows: int) -> int:
        """How many slots can decode inside a prefill of this many rows."""
        return min(self.slots, rows * self.platform.piece // 2) if self.platform.mixes else 0

    def empty_cache(self) -> Cache:
        return cast(Cache, zeros_like(self.attention.abstract_cache(self.architecture.layers, self.pages)))

    def empty_pieces(self, rows: int) -> Pieces:
        shapes = (rows, self.platform.piece), (rows,), (rows,), (rows, self._table_width)
        return Pieces(*(np.zeros(shape, np.int32) for shape in shapes))

    def empty_slots(self, slots: int) -> Slots:
        shapes = [(slots,)] * 5 + [(slots, 4), (slots, self._table_width)]
        no_script = np.full((slots, STEPS), -1, np.int32)
        sampling = np.ones((2, slots), np.float32)
        return Slots._make([*(np.zeros(shape, np.int32) for shape in shapes), no_script, *sampling])

    def on_devices(self, array: np.ndarray) -> Array:
        return jax.device_put(array, NamedSharding(self.mesh, PartitionSpec()))

    @program("prefill_options", donate_argnames="cache")
    def prefill(
        self, weights: Weights, cache: Cache, pieces: Pieces, riders: Slots | None, stops: Stops
    ) -> tuple[Cache, Drawn | None]:
        """Write the pieces to the cache. Riders sample a token in the first rows, which hold no piece."""
        decoder, offsets = self._decoder(weights), jnp.arange(self.platform.piece)[None]
        view = Sequences(pieces.tables, pieces.start[:, None] + offsets, offsets < pieces.length[:, None])
        if riders is None:
            return self._read(decoder, cache, (view,), [pieces.tokens])[2], None
        views, tokens = (view, riders.sequences()), [pieces.tokens, riders.token[:, None]]
        *states, cache = self._read(decoder, cache, views, tokens)
        own = [x[: len(riders.token)] for x in states]
        return cache, self._sample(decoder, own, riders, _nothing_drawn(riders), 0, stops)[1]

    @program("decode_options", donate_argnames="cache")
    def decode(
        self, weights: Weights, cache: Cache, slots: Slots, stops: Stops, steps: Array, pauses: Array
    ) -> tuple[Cache, Drawn]:
        """Sample for `steps` tokens, or until `pauses` slots have stopped or spent their budget."""
        decoder, fewest = self._decoder(weights), jnp.maximum(slots.running().sum() - pauses, 0)

        def next_token(state: tuple) -> tuple:
            step, cache, slots, drawn = state
            *states, cache = self._read(decoder, cache, (slots.sequences(),), [slots.token[:, None]])
            return step + 1, cache, *self._sample(decoder, states, slots, drawn, step, stops)

        with jax.named_scope("tokens"):
            _, cache, _, drawn = jax.lax.while_loop(
                lambda state: (state[0] < steps) & (state[2].running().sum() > fewest),
                next_token,
                (jnp.int32(0), cache, slots, _nothing_drawn(slots)),
            )
        return cache, drawn

    @property
    def _table_width(self) -> int:
        return -(-self.max_tokens // TABLE_UNIT) * TABLE_UNIT // PAGE

    def _decoder(self, weights: Weights) -> Decoder:
        return Decoder(self.architecture, self.platform, weights, self.sizes.dtype)

    def _read(
        self, decoder: Decoder, cache: Cache, views: tuple[Sequences, ...], tokens: list[HostOrDevice]
    ) -> tuple[Array, Array, Cache]:
        """Run the layers on these tokens. Returns what `Tail` needs to make their logits, and the cache."""
        rotation = rotation_at(self.architecture, overlay(views, [view.positions for view in views]))
        over_cache = self.attention.over_cache(*views)

        def attend(cache: Cache, index: Array, layer: Layer, x: Array) -> tuple[Array, Cache]:
            return over_cache(cache, index, *layer.before_attention(x, rotation))

        return decoder.trunk(decoder.embed(overlay(views, tokens)), attend, cache)

    @jax.named_scope("sample")
    def _sample(
        self,
        decoder: Decoder,
        states: list[Array],
        slots: Slots,
        drawn: Drawn,
        step: int | Array,
        stops: Stops,
    ) -> tuple[Slots, Drawn]:
        """Draw a token for each slot, note it in column `step` of `drawn`, and advance the running slots."""
        running, greedy = slots.running(), slots.temperature == 0
        logits = decoder.tail()(
            states[0], states[1], (slots.temperature + greedy)[:, None], self.tokenizer_size
        )
        keys = jax.vmap(_noise_key)(slots.episode, slots.drawn)
        token, logprobs = jax.vmap(draw)(keys, logits, jnp.asarray(slots.top_p), jnp.asarray(greedy))
        token = jnp.where(slots.script[:, step] < 0, token, slots.script[:, step])
        logprob = jnp.take_along_axis(logprobs, token[:, None], 1)[:, 0]
        slots = slots._replace(
            token=token,
            position=slots.position + running,
            stop_state=jnp.where(running, stops[slots.stop_state, token], slots.stop_state),
            budget=slots.budget - running,
            drawn=slots.drawn + running,
        )
        tokens, logprobs = drawn.tokens.at[:, step].set(token), drawn.logprobs.at[:, step].set(logprob)
        return slots, Drawn(tokens, logprobs, slots.stop_state, slots.budget)


def _nothing_drawn(slots: Slots) -> Drawn:
    logprobs = jnp.zeros(slots.script.shape, jnp.float32)
    return Drawn(jnp.zeros_like(slots.script), logprobs, slots.stop_state, slots.budget)


def _noise_key(identity: Int[HostOrDevice, " 4"], drawn: Int[HostOrDevice, ""]) -> Array:
    """The key depends on the episode and its progress alone, so that no slot or timing changes a token."""
    key = jax.random.key(0)
    for part in (*identity, drawn):
        key = jax.random.fold_in(key, part)
    return key
