"""The host loop that drives many agents through one engine, retrieving in threads while slots decode."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from srr1_jax.agents import Search, Steps
from srr1_jax.episode import Episode, Passage
from srr1_jax.rollout.engine import Call, Engine

SEARCH_THREADS = 4
GRACE_SECONDS = 0.005  # a search that returns this soon does not lose a round of decoding


@dataclass(eq=False)
class Job:
    episode: Episode
    steps: Steps
    identity: tuple[int, int, int, int]  # seed, step, question, sample
    script: Sequence[int] = ()  # ids to take in place of those drawn, to replay an episode


class Driver:
    """`watch(job, finished)` is called whenever an episode has grown; `check()` may raise to abandon all."""

    def __init__(
        self,
        engine: Engine,
        search: Callable[[list[str]], list[list[Passage]]],
        watch: Callable[[Job, bool], None],
        check: Callable[[], None],
    ) -> None:
        self.search_wait = 0.0  # seconds in which nothing decoded for want of a search
        self._engine, self._search, self._watch, self._check = engine, search, watch, check
        self._queries: list[tuple[Job, str]] = []
        self._searching: dict[Future, list[Job]] = {}
        self._started = 0  # and not yet finished

    def run(self, queue: deque[list[Job]], share: int) -> None:
        """Take groups from `queue`, which other replicas share, to keep the slots busy until all are done.

        This replica's `share` of the episodes starts at once if it is not much more than its slots. They then
        take turns and end together, where a small second wave would run on with most slots idle.
        """
        slots = share if share <= 1.5 * self._engine.sampler.slots else self._engine.sampler.slots
        threads = ThreadPoolExecutor(SEARCH_THREADS)
        finished: list[Call] = []
        try:
            while self._started or queue:
                self._check()
                # Agents take their turns while the device works. That round is brief, so they soon rejoin.
                busy = self._engine.launch(brief=bool(finished))
                for call in finished:
                    self._advance(call.owner, call.turn())
                self._refill(queue, slots)
                self._exchange_searches(threads, busy)
                finished = self._engine.collect()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _refill(self, queue: deque[list[Job]], slots: int) -> None:
        while len(self._engine) < slots and self._started < 2 * slots:
            try:
                group = queue.popleft()
            except IndexError:
                break
            self._started += len(group)
            for job in group:
                self._advance(job, None)

    def _advance(self, job: Job, answer: Any) -> None:
        request = None
        with suppress(StopIteration):
            request = job.steps.send(answer)
        if request is None:
            self._started -= 1
        elif isinstance(request, Search):
            self._queries.append((job, request.query))
        else:
            drawn = job.episode.sampled_tokens
            self._engine.submit(Call(request, job.identity, drawn, job, job.script[drawn:]))
        self._watch(job, request is None)

    def _exchange_searches(self, threads: ThreadPoolExecutor, busy: bool) -> None:
        sent, self._queries = self._queries, []
        if sent:
            self._searching[threads.submit(self._search, [query for _, query in sent])] = [
                job for job, _ in sent
            ]
        if not self._searching:
            return
        start = time.perf_counter()
        patience = 0.1 if not self._engine else GRACE_SECONDS if sent else 0
        done, _ = wait(self._searching, patience, FIRST_COMPLETED)
        self.search_wait += 0 if busy else time.perf_counter() - start
        for future in done:
            for job, passages in zip(self._searching.pop(future), future.result(), strict=True):
                self._advance(job, passages)
