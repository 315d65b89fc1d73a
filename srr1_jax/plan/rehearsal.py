"""A step played through the real engine and packer, with stand-ins that note each call of a program."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np

from srr1_jax.config import Config
from srr1_jax.episode import Episode
from srr1_jax.memory import Sizes, logit_chunk
from srr1_jax.plan.episodes import replay
from srr1_jax.plan.roofline import WAIT, Event, Work
from srr1_jax.rollout import engine
from srr1_jax.rollout.driver import Driver
from srr1_jax.rollout.sampler import STEPS, Drawn, Sampler
from srr1_jax.training.tree import pack

# The host's seconds: for an agent's turn with its tokenising, for a slot in a call, and for packing a token.
TURN, SLOT, PACKED = 9e-4, 1e-5, 7e-7


def _union(tables: np.ndarray, lengths: np.ndarray, band: int) -> int:
    used = 16 * np.arange(tables.shape[1])[None] < lengths[:, None]
    pages = np.where(used, tables, -1)[:, : max(1, used.sum(1).max())].reshape(len(tables) // band, -1)
    return -(-max(len(set(row.tolist()) - {-1}) for row in pages) // 64)


def rollout(sampler: Sampler, groups: Sequence[Sequence[Episode]]) -> list[Event]:
    events: list[Event] = []

    def prefill(_: Any, __: Any, ___: Any, pieces: Any) -> None:
        ends = pieces.start + pieces.length
        events.append(Work(("prefill", len(ends)), {"attention": _union(pieces.tables, ends, 4)}))

    def decode(_: Any, __: Any, ___: Any, slots: Any, *rest: Any) -> Any:
        budget = np.where(slots.stop_state != 0, slots.budget, 0)
        steps = min(STEPS, np.sort(budget[budget > 0])[rest[-1] - 1])
        chunks = sum(
            _union(slots.tables, np.where(budget > n, slots.position + n + 1, 0), 8) for n in range(steps)
        )
        loops = {"tokens": steps, "draw": steps, "attention": chunks}
        events.extend([SLOT * (budget > 0).sum(), Work(("decode", len(budget)), loops), WAIT])
        after = slots._replace(budget=slots.budget - np.minimum(budget, steps))
        return None, after, Drawn(slots.script, np.zeros(slots.script.shape))

    class Stops:
        table = None

        def start(self, _: Any) -> int:
            return 1

    with mock.patch.multiple(engine, prefill=prefill, decode=decode, abstract_cache=lambda *_: ()):
        playing = engine.Engine(sampler, {}, Stops(), 1.0, 1.0)
        driver = Driver(playing, lambda _: [], lambda *_: events.append(TURN), lambda: None)
        driver.run(deque([replay(episode, 0) for episode in group] for group in groups), sampler.slots)
    return events


def update(config: Config, sizes: Sizes, rows: int, episodes: Sequence[Episode]) -> list[Event]:
    turns = [turn for episode in episodes for turn in episode.turns]
    batches = pack(turns, sizes.row_tokens, config.agent.max_tokens, rows)
    events: list[Event] = [PACKED * sum(batch.tokens.size for batch in batches)]
    for batch in batches:
        size = batch.tokens.shape[1]
        block, chunk = math.gcd(size, 512), math.gcd(size, 1024)
        visits = max(
            np.mean(
                [
                    -(-((places <= b.max()) & (ends > b.min())).sum() // chunk)
                    for b in places.reshape(-1, block)
                ]
            )
            for places, ends in zip(batch.places, batch.ends, strict=True)
        )
        logits = -(-(batch.entries >= 0).sum(1).max() // math.gcd(size, logit_chunk("gpu")))
        for name in ("score", "accumulate"):
            events += [Work((name, size), {"attention": visits, "logits": logits}), WAIT]
    return [*events, Work(("apply",)), WAIT]
