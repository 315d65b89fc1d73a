"""Playing questions on all of this host's devices."""

import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from srr1_jax.agents import Agent
from srr1_jax.agents.reward_calls import PendingRewards
from srr1_jax.episode import Episode, Question
from srr1_jax.model.architecture import Weights
from srr1_jax.model.layout import copy_to_replicas
from srr1_jax.model.runtime import Runtime
from srr1_jax.rollout.driver import Driver, Job
from srr1_jax.rollout.engine import Engine
from srr1_jax.rollout.sampler import SamplerPrograms
from srr1_jax.rollout.stops import StopTable
from srr1_jax.rollout.tools import PendingTools, SearchFunction
from srr1_jax.system.calls import CallPool
from srr1_jax.system.interrupts import check_signals


@dataclass
class RolloutStats:
    """What one call of `Rollouts.run` took."""

    prefilled: int  # tokens
    flops: float
    seconds: dict[str, float]  # under their names in `metrics.jsonl`


class Abandoned(Exception):
    """Another replica failed."""


class Rollouts:
    """Plays and scores episodes. Each replica is a whole copy of the model, with a sampler of its own."""

    def __init__(
        self, runtime: Runtime, max_tokens: int, search: SearchFunction, tools: CallPool, rewards: CallPool
    ) -> None:
        self._runtime, self._search, self._tools, self._rewards = runtime, search, tools, rewards
        self._stops = StopTable(runtime.tokenizer)
        self.samplers = [
            SamplerPrograms(
                runtime.architecture,
                runtime.platform,
                mesh,
                runtime.sizes,
                runtime.tokenizer.size,
                max_tokens,
            )
            for mesh in runtime.replicas
        ]

    def job(self, agent: Agent, question: Question, step: int = 0, sample: int = 0) -> Job:
        """An episode that has yet to start. Its noise follows from the seed and these arguments."""
        episode = Episode(question, agent.name)
        identity = agent.config.seed, step, zlib.crc32(question.id.encode(errors="replace")) >> 1, sample
        return Job(episode, agent.play(episode, self._runtime.tokenizer), identity, agent=agent)

    def place(self, weights: Weights) -> list[Weights]:
        """A copy of the weights for each replica. Every host calls this together."""
        runtime = self._runtime
        return copy_to_replicas(
            weights,
            runtime.architecture,
            runtime.platform,
            runtime.mesh,
            runtime.replicas,
            runtime.sizes.dtype,
        )

    def engine(self, replica: int, weights: Weights, temperature: float, top_p: float) -> Engine:
        return Engine(self.samplers[replica], weights, self._stops, temperature, top_p)

    def pending_tools(self) -> PendingTools[Job]:
        return PendingTools(self._search, self._tools)

    def run(
        self,
        placed: Sequence[Weights],
        groups: Sequence[list[Job]],
        temperature: float,
        top_p: float,
        *,
        watch: Callable[[Job], None] = lambda job: None,
        on_scored: Callable[[Job], None] | None = None,
    ) -> RolloutStats:
        """Play the jobs' episodes, a thread for each replica. A group stays together to share its prompt.

        `watch` sees a job whenever its episode has grown. With `on_scored`, each finished
        episode goes to its agent's reward, and `on_scored` gets the job once it has its `scores`.
        """
        placed, rewards = placed[: len(groups)], PendingRewards(self._rewards)
        job_of = {id(job.episode): job for group in groups for job in group}
        group_of = {job: peers for group in groups for peers in [[j.episode for j in group]] for job in group}
        # Each replica starts with its share, so that the first to wake does not take a small batch whole.
        queue, failed, one_at_a_time = deque(groups), threading.Event(), threading.Lock()
        share = -(-sum(map(len, groups)) // max(1, len(placed)))
        tool_seconds, reward_seconds = self._tools.seconds, self._rewards.seconds
        ends: list[float] = []

        def check() -> None:
            check_signals()
            if failed.is_set():
                raise Abandoned

        def report(job: Job, finished: bool) -> None:
            with one_at_a_time:
                ends.extend([time.perf_counter()] * finished)
                watch(job)
                if finished and on_scored and job.agent:
                    rewards.submit(job.agent, job.episode, group_of[job])

        def drive(replica: int, weights: Weights) -> tuple[int, float, float, float]:
            engine, tools = self.engine(replica, weights, temperature, top_p), self.pending_tools()
            Driver(engine, tools, report, check).run(queue, share)
            return engine.prefilled, engine.flops, tools.search_wait, tools.tool_wait

        def collect_rewards(drivers: list[Future]) -> None:
            """On this thread, until all episodes are played and scored or something fails."""
            while not all([each.done() and each.result() for each in drivers]) or rewards:
                check_signals()
                for episode, scores in rewards.next_scored(patience=0.1):
                    job = job_of[id(episode)]
                    job.scores = scores
                    if on_scored:
                        on_scored(job)

        with closing(rewards), ThreadPoolExecutor(len(self.samplers)) as threads:
            try:
                drivers = [threads.submit(drive, *pair) for pair in enumerate(placed)]
                for driver in drivers:
                    driver.add_done_callback(rewards.wake)
                collect_rewards(drivers)
            finally:
                failed.set()
        counts = [driver.result() for driver in drivers]
        prefilled, flops, search_wait, tool_wait = (sum(each[n] for each in counts) for n in range(4))
        seconds = {
            "search_wait_seconds": search_wait / max(1, len(placed)),
            "tool_wait_seconds": tool_wait / max(1, len(placed)),
            "reward_wait_seconds": time.perf_counter() - ends[-1] if ends else 0,
            "tool_seconds": self._tools.seconds - tool_seconds,
            "reward_seconds": self._rewards.seconds - reward_seconds,
            # For so long, the last twentieth of the episodes held up the rest.
            "rollout_tail_seconds": ends[-1] - ends[max(0, len(ends) * 19 // 20 - 1)] if ends else 0,
        }
        return RolloutStats(int(prefilled), flops, seconds)
