"""Continuous batching for requests that come and go: a thread for each replica takes them from one queue."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from srr1_jax.agents import Generate
from srr1_jax.policy import Policy
from srr1_jax.rollout.driver import Driver, Job
from srr1_jax.rollout.engine import Engine
from srr1_jax.rollout.tools import PendingTools


@dataclass(eq=False)
class Ticket(Job):
    """A request's episode. A replica's thread writes these fields, and then calls `notify`."""

    notify: Callable[[], object] = lambda: None
    most_tokens: int | None = None  # that the episode may sample
    turn: tuple[int, tuple[int, ...]] = (0, ())  # how many segments precede the unfinished turn, and its ids
    is_done: bool = False
    is_abandoned: bool = False  # its client has left
    error: BaseException | None = None


class Full(Exception):
    """Every slot and every place in the queue is taken."""


class Closed(Exception):
    """The server is stopping."""


class Batcher:
    """Holds at most `waiting` requests beyond those that fit the slots. Making one compiles the programs."""

    def __init__(self, policy: Policy, waiting: int) -> None:
        self._rollouts, sampling = policy.components.rollouts, policy.config.eval
        self._room = waiting + sum(sampler.slots for sampler in self._rollouts.samplers)
        self._queue: deque[list[Job]] = deque()
        self._tickets: set[Ticket] = set()
        self._changed, self._is_closed = threading.Condition(), False
        self._engines = [
            self._rollouts.engine(replica, weights, sampling.temperature, sampling.top_p)
            for replica, weights in enumerate(policy.placed)
        ]
        for engine in self._engines:
            engine.compile()
        self._threads = [threading.Thread(target=self._work, args=(e,), daemon=True) for e in self._engines]
        for thread in self._threads:
            thread.start()

    def __len__(self) -> int:
        return len(self._tickets)

    def submit(self, ticket: Ticket) -> None:
        with self._changed:
            if len(self._tickets) >= self._room:
                raise Full
            self._tickets.add(ticket)
            self._queue.append([ticket])
            self._changed.notify_all()

    def abandon(self, ticket: Ticket) -> None:
        """Its place in the queue is free at once, and its slot when the present round ends."""
        ticket.is_abandoned = True
        with suppress(ValueError):
            self._queue.remove([ticket])
            self._end(ticket)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _work(self, engine: Engine) -> None:
        is_sound = True
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._is_closed)
            driver = LiveDriver(engine, self._rollouts.pending_tools(), self._end, self._check)
            try:
                self._check()
                if not is_sound:
                    engine.reset()
                is_sound = True
                driver.run(self._queue, engine.sampler.slots)
            except Closed:
                return
            except Exception as error:  # the sampler's own, after which its cache is not to be trusted
                # If even starting anew fails, those who wait must hear of it.
                self._fail([*driver.tickets] if is_sound else self._take_waiting(), error)
                is_sound = False

    def _take_waiting(self) -> list[Ticket]:
        taken: list[Job] = []
        with suppress(IndexError):
            while True:
                taken += self._queue.popleft()
        return cast(list[Ticket], taken)

    def _fail(self, tickets: list[Ticket], error: Exception) -> None:
        for ticket in tickets:
            ticket.error = error.with_traceback(None)  # which would hold on to the cache
            self._end(ticket)

    def _check(self) -> None:
        if self._is_closed:
            raise Closed

    def _end(self, ticket: Ticket) -> None:
        self._tickets.discard(ticket)
        ticket.is_done = True
        ticket.notify()


class LiveDriver(Driver):
    """A driver for which one episode's failure, or its client's leaving, ends that episode alone."""

    def __init__(
        self,
        engine: Engine,
        tools: PendingTools[Job],
        on_end: Callable[[Ticket], None],
        check: Callable[[], None],
    ) -> None:
        super().__init__(engine, tools, self._report, check)
        self.tickets: set[Ticket] = set()  # under way
        self._on_end = on_end

    def _report(self, job: Job, finished: bool) -> None:
        assert isinstance(job, Ticket)
        if finished:
            self.tickets.remove(job)
            self._on_end(job)
        else:
            job.notify()

    def _advance(self, job: Job, answer: object) -> None:
        assert isinstance(job, Ticket)
        self.tickets.add(job)
        if job.is_abandoned:
            return self._end(job)
        try:
            return super()._advance(job, answer)
        except Exception as error:
            job.error = error
            return self._end(job)

    def _generate(self, job: Job, request: Generate) -> None:
        assert isinstance(job, Ticket)
        if job.most_tokens is None:
            super()._generate(job, request)
        elif (left := job.most_tokens - job.episode.sampled_tokens) > 0:
            super()._generate(job, request._replace(max_tokens=min(request.max_tokens, left)))
        else:
            job.episode.truncated = True
            self._end(job)

    def _after_round(self) -> None:
        for ticket in self._engine.withdraw(lambda ticket: ticket.is_abandoned):
            self._end(ticket)
        for generation in self._engine.running:
            ticket = generation.owner
            ticket.turn = len(ticket.episode.segments), tuple(generation.sampled)
            ticket.notify()
