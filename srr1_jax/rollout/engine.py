"""Continuous batching: requests take a slot, and leave as turns. `sampler.py` explains slots and pieces."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from srr1_jax.agents import Generate
from srr1_jax.episode import Turn
from srr1_jax.errors import check_finite
from srr1_jax.model.architecture import Weights
from srr1_jax.model.attention import Cache
from srr1_jax.rollout.pages import Lease, PagePool
from srr1_jax.rollout.sampler import STEPS, Drawn, Pieces, SamplerPrograms, Slots
from srr1_jax.rollout.stops import STOPPED, StopTable


@dataclass(eq=False)
class Generation[Owner]:
    """An agent's request to generate, with what has been sampled for it so far."""

    request: Generate
    identity: tuple[int, int, int, int]  # seed, step, question, sample
    drawn_before: int  # tokens of the episode's earlier turns; with `identity`, this seeds its noise
    owner: Owner  # whoever waits for the turn
    script: Sequence[int] = ()  # ids to take in place of those drawn
    sampling: tuple[float, float] | None = None  # its own temperature and top-p, in place of the engine's
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stop_state: int = STOPPED
    lease: Lease = field(default_factory=Lease)
    ready_at: int = 0  # it can decode once the engine has prefilled this many pieces

    @property
    def length(self) -> int:
        return len(self.request.context) + len(self.sampled)

    @property
    def budget(self) -> int:
        return self.request.max_tokens - len(self.sampled)

    @property
    def reach(self) -> int:
        """How many tokens it can have in the cache after one more decode."""
        return self.length - 1 + min(STEPS, self.budget)

    def cached(self) -> list[int]:
        """All tokens but the newest, which decoding writes as it reads it."""
        return [*self.request.context, *self.sampled][:-1]

    def turn(self) -> Turn:
        context, sampled = (np.array(ids, np.int32) for ids in (self.request.context, self.sampled))
        return Turn(context, sampled, np.array(self.logprobs, np.float32))


class Piece(NamedTuple):
    tokens: list[int]
    start: int
    pages: list[int]


class Engine:
    """Generates on one replica. New weights get a new engine, so no cached prefix outlasts an update.

    A round runs one program: `launch` starts it, and `collect` waits for it. Between them the host is free.
    """

    def __init__(
        self, sampler: SamplerPrograms, weights: Weights, stops: StopTable, temperature: float, top_p: float
    ) -> None:
        self.sampler = sampler
        self.prefilled, self.flops = 0, 0.0
        self._weights, self._stops = weights, stops
        self._sampling, self._piece = (temperature, top_p), sampler.platform.piece
        self._table: np.ndarray | None = None  # the stop table of which the device has a copy
        self.reset()

    def reset(self) -> None:
        """Forget every generation and every cached prefix."""
        self._cache: Cache = ()  # first, so that two caches are never held
        self._pool, self._cache = PagePool(self.sampler.pages), self.sampler.empty_cache()
        self._waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        # They stay in order, since a generation may share pages with an earlier one.
        self._pieces: deque[Piece] = deque()
        self._pieces_read = 0
        self._launched: tuple[list[Generation], Drawn | None] = [], None

    def compile(self) -> None:
        """Run each program on an empty batch, so that no later request waits for the compiler."""
        sampler = self.sampler
        self._copy_stops()
        for rows in sampler.platform.prefill_sizes:
            self._launch_prefill(sampler.empty_pieces(rows), [])
        for size in sampler.decode_sizes:
            limits = np.int32(1), np.int32(1)
            self._cache, _ = sampler.decode(
                self._weights, self._cache, sampler.empty_slots(size), self._placed_stops, *limits
            )

    def __len__(self) -> int:
        return len(self._waiting) + len(self.running)

    def submit(self, generation: Generation) -> None:
        if not generation.request.context:
            raise ValueError("an agent must generate from a context of at least one token")
        generation.stop_state = self._stops.start(generation.request.stops)
        self._waiting.append(generation)

    def launch(self, *, brief: bool) -> bool:
        """Fill free slots and start a prefill, or else a decode (of one token if `brief`). False if idle."""
        if not self._pieces:
            self._make_room()
        self._admit()
        ready = [generation for generation in self.running if generation.ready_at <= self._pieces_read]
        ready = [generation for generation in ready if self._pool.grow(generation.lease, generation.reach)]
        ready.sort(key=lambda generation: generation.lease.pages)  # neighbours share their prefixes
        self._copy_stops()
        if self._pieces:
            self._prefill(ready if self.sampler.platform.mixes else [])
        elif ready:
            self._decode(ready, 1 if brief else STEPS)
        return bool(self.running)

    def collect(self) -> list[Generation]:
        """Wait for the round's program, and return the generations that it finished."""
        (generations, drawn), self._launched = self._launched, ([], None)
        if not generations:
            return []
        tokens, logprobs, states, budgets = jax.device_get(drawn)
        for slot, generation in enumerate(generations):
            count = int(generation.budget - budgets[slot])
            self._count_flops(generation.length - 1, count, scored=count)
            generation.sampled += tokens[slot, :count].tolist()
            generation.logprobs += logprobs[slot, :count].tolist()
            generation.stop_state = states[slot]
            check_finite(logprobs[slot, :count], "the sampler")
        finished = [
            generation
            for generation in generations
            if generation.stop_state == STOPPED or not generation.budget
        ]
        for generation in finished:
            self._leave(generation)
        return finished

    def withdraw(self, is_unwanted: Callable[[Any], bool]) -> list[Any]:
        """Between rounds, drop the unwanted owners' generations, and return those owners.

        One whose context is still being read stays until a later call, since others may share its pages.
        """
        waiting = [each for each in self._waiting if is_unwanted(each.owner)]
        running = [g for g in self.running if is_unwanted(g.owner) and g.ready_at <= self._pieces_read]
        for generation in waiting:
            self._waiting.remove(generation)
        for generation in running:
            self._leave(generation)
        return [generation.owner for generation in (*waiting, *running)]

    def _copy_stops(self) -> None:
        if self._table is not (table := self._stops.table):
            self._table, self._placed_stops = table, self.sampler.on_devices(table)

    def _make_room(self) -> None:
        """While pages are short, the newest generation waits again. It later prefills what it has lost."""
        while not all(self._pool.grow(generation.lease, generation.reach) for generation in self.running):
            self._waiting.appendleft(self.running[-1])
            self._leave(self.running[-1])

    def _leave(self, generation: Generation) -> None:
        self.running.remove(generation)
        self._pool.share(generation.lease, generation.cached())
        self._pool.release(generation.lease)

    def _admit(self) -> None:
        """Give free slots to those that wait, and queue the pieces of their contexts that the cache lacks."""
        while self._waiting and len(self.running) < self.sampler.slots:
            generation = self._waiting[0]
            tokens = generation.cached()
            generation.lease = self._pool.lease(tokens)
            known = generation.lease.length
            if not self._pool.grow(generation.lease, generation.reach, spare=2 * len(self.running)):
                self._pool.release(generation.lease)
                break
            self._pool.share(generation.lease, tokens)
            self.running.append(self._waiting.popleft())
            self._pieces += (
                Piece(tokens[at : at + self._piece], at, generation.lease.pages)
                for at in range(known, len(tokens), self._piece)
            )
            generation.ready_at = self._pieces_read + len(self._pieces)
            self.prefilled += len(tokens) - known
            self._count_flops(known, len(tokens) - known, scored=0)

    def _prefill(self, riders: list[Generation]) -> None:
        """Start the largest batch that riders and pieces nearly fill. Other pieces wait for a later round."""
        sampler, taken = self.sampler, -(-len(riders) // self._piece)
        sizes = sampler.platform.prefill_sizes
        sizes = tuple(size for size in sizes if sampler.riders(size) >= len(riders)) or sizes[-1:]
        filled = sampler.platform.prefill_filled
        rows = max((size for size in sizes if taken + len(self._pieces) >= filled * size), default=sizes[0])
        riders = riders[: sampler.riders(rows)]
        batch = sampler.empty_pieces(rows)
        for row in range(-(-len(riders) // self._piece), rows)[: len(self._pieces)]:
            tokens, start, pages = self._pieces.popleft()
            batch.tokens[row, : len(tokens)], batch.tables[row, : len(pages)] = tokens, pages
            batch.start[row], batch.length[row] = start, len(tokens)
            self._pieces_read += 1
        self._launch_prefill(batch, riders)

    def _launch_prefill(self, batch: Pieces, riders: list[Generation]) -> None:
        sampler = self.sampler
        slots = self._slots(riders, sampler.riders(len(batch.start))) if sampler.platform.mixes else None
        self._cache, drawn = sampler.prefill(self._weights, self._cache, batch, slots, self._placed_stops)
        self._launched = riders, drawn

    def _decode(self, generations: list[Generation], steps: int) -> None:
        slots = self._slots(
            generations, min(size for size in self.sampler.decode_sizes if size >= len(generations))
        )
        limits = np.int32(steps), np.int32(max(1, len(generations) // 8))
        self._cache, drawn = self.sampler.decode(
            self._weights, self._cache, slots, self._placed_stops, *limits
        )
        self._launched = generations, drawn

    def _slots(self, generations: list[Generation], size: int) -> Slots:
        slots = self.sampler.empty_slots(size)
        for slot, generation in enumerate(generations):
            script = generation.script[len(generation.sampled) : len(generation.sampled) + STEPS]
            slots.token[slot] = (generation.sampled or generation.request.context)[-1]
            slots.position[slot] = generation.length - 1
            slots.stop_state[slot], slots.budget[slot] = generation.stop_state, generation.budget
            slots.drawn[slot], slots.episode[slot] = (
                generation.drawn_before + len(generation.sampled),
                generation.identity,
            )
            slots.tables[slot, : len(generation.lease.pages)] = generation.lease.pages
            slots.script[slot, : len(script)] = script
            slots.temperature[slot], slots.top_p[slot] = generation.sampling or self._sampling
        return slots

    def _count_flops(self, start: int, tokens: int, scored: int) -> None:
        self.flops += self.sampler.architecture.flops(tokens, tokens * (start + (tokens + 1) / 2), scored)
