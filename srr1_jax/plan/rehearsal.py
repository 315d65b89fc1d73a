"""A step played through the real engine and packer, with stand-ins that note each call of a program."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from srr1_jax.episode import Episode
from srr1_jax.model.sharding import mesh_rows
from srr1_jax.plan import work
from srr1_jax.plan.episodes import replay
from srr1_jax.plan.programs import Programs
from srr1_jax.plan.roofline import WAIT, Event
from srr1_jax.rollout.driver import Driver, Job
from srr1_jax.rollout.engine import Engine
from srr1_jax.rollout.sampler import Drawn, Pieces, SamplerPrograms, Slots
from srr1_jax.rollout.tools import PendingTools
from srr1_jax.system.calls import CallPool
from srr1_jax.training.batch import Packed, make_batch
from srr1_jax.training.loss import kl_weights

# The host's seconds: for an agent's turn with its tokenising, for a slot in a call, and for packing a token.
TURN, SLOT, PACKED = 9e-4, 1e-5, 7e-7
WAVES = 8  # a rollout that fills its slots more often than this is scaled from that much of it


class StandIn:
    """Takes the place of a sampler, whose slots follow their scripts, and of a stop table with no stops."""

    table = ()

    def __init__(self, sampler: SamplerPrograms) -> None:
        self.events: list[Event] = []
        self._sampler = sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def start(self, _: object) -> int:
        return 1

    def on_devices(self, _: object) -> None:
        return None

    def empty_cache(self) -> None:
        return None

    def prefill(
        self, _: object, cache: None, pieces: Pieces, riders: Slots | None, __: object
    ) -> tuple[None, Drawn | None]:
        self.events.append(work.prefill(self._sampler, pieces, riders))
        return cache, riders and self._drawn(riders, 1)

    def decode(
        self, _: object, cache: None, slots: Slots, __: object, steps: int, pauses: int
    ) -> tuple[None, Drawn]:
        steps = int(min(steps, np.sort(slots.budget[slots.running()])[pauses - 1]))
        self.events.append(work.decode(self._sampler, slots, steps))
        return cache, self._drawn(slots, steps)

    def _drawn(self, slots: Slots, steps: int) -> Drawn:
        self.events.insert(-1, SLOT * int(slots.running().sum()))
        tokens, budget = Awaited(np.asarray(slots.script), self.events), np.maximum(slots.budget - steps, 0)
        return Drawn._make([tokens, np.zeros(slots.script.shape), slots.stop_state, budget])


class Awaited:
    """A result for which the host waits when it reads it, and not before."""

    def __init__(self, value: np.ndarray, events: list[Event]) -> None:
        self._value, self._events = value, events

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        self._events.append(WAIT)
        return self._value


def rollout(programs: Programs, groups: Sequence[Sequence[Episode]]) -> tuple[list[Event], float]:
    """One replica's share of the groups, and how many times as long it is as what was played of it.

    Searches take no time.
    """
    stand_in: Any = StandIn(programs.sampler)
    events, engine = stand_in.events, Engine(stand_in, {}, stand_in, 1.0, 1.0)
    tools = PendingTools[Job](lambda _: [], CallPool("tools", 1, None))
    driver = Driver(engine, tools, lambda *_: events.append(TURN), lambda: None)
    share = groups[:: programs.update.mesh.size // programs.sampler.mesh.size]
    played = share[: -(-WAVES * programs.sampler.slots // len(share[0]))]
    driver.run(deque([replay(e, 0) for e in group] for group in played), sum(map(len, played)))
    return [work.gather(programs.update), WAIT, *events], len(share) / len(played)


def update(programs: Programs, groups: Sequence[Sequence[Episode]]) -> list[Event]:
    """As `Trainer.update` goes, with an advantage for every episode, so that none is left out."""
    config, update_programs = programs.config, programs.update
    events: list[Event] = []

    def run(call: Any, packed: Packed) -> None:
        gather = (
            [work.gather(update_programs), WAIT]
            if update_programs.sizes.whole and packed.micro_batches
            else []
        )
        events.extend([*gather, *(call(update_programs, rows) for rows in packed.micro_batches), WAIT])

    for number, part in enumerate(np.array_split(np.arange(len(groups)), config.train.updates)):
        episodes = [episode for index in part.tolist() for episode in groups[index]]
        weights = kl_weights(len(episodes), config.loss, config.seed, 1)
        sizes = update_programs.sizes.row_tokens, config.agent.max_tokens, mesh_rows(update_programs.mesh)
        batch = make_batch(config.loss, *sizes, episodes, [1.0] * len(episodes), 1.0, weights.tolist())
        packed = [batch.rows] if batch.kl_rows is batch.rows else [batch.rows, batch.kl_rows]
        events.append(PACKED * sum(rows.tokens.size for each in packed for rows in each.micro_batches))
        for each in [batch.kl_rows] + [batch.rows] * (number > 0) * (1 + (config.loss.ratio == "sequence")):
            run(work.score, each)
        run(work.accumulate, batch.rows)
        events += [work.apply(update_programs), WAIT]
    return events
