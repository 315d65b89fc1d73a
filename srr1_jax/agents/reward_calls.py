"""Calling rewards side by side, as episodes finish."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from queue import Empty, SimpleQueue
from typing import Any

from srr1_jax.agents import METHODS
from srr1_jax.agents.agent import Agent
from srr1_jax.agents.scores import GroupReward, scores_of
from srr1_jax.episode import Episode, Record
from srr1_jax.errors import UserError
from srr1_jax.system.calls import CallPool


class PendingRewards:
    """The calls of a reward that are under way. Its length is their number."""

    def __init__(self, calls: CallPool) -> None:
        self._calls = calls
        self._finished: Counter[int] = Counter()  # episodes, by the id of their group
        self._running: dict[Future[Any], tuple[Agent, Sequence[Episode]]] = {}
        self._done: SimpleQueue[Future[Any] | Callable[[], object]] = (
            SimpleQueue()
        )  # or work for the thread that waits

    def __len__(self) -> int:
        return len(self._running)

    def submit(self, agent: Agent, episode: Episode, group: Sequence[Episode]) -> None:
        """Take a finished episode of `group`. A group reward starts with the last to finish."""
        self._finished[id(group)] += 1
        is_of_group = isinstance(agent.reward, GroupReward)
        if not is_of_group or self._finished[id(group)] == len(group):
            label = f"the reward for question {episode.question.id}"
            arguments = list(group) if is_of_group else episode, agent.config
            future = self._start(label, agent.reward, *arguments)
            self._running[future] = agent, group if is_of_group else [episode]
            future.add_done_callback(self._done.put)

    def _start(self, label: str, reward: Callable[..., object], *arguments: object) -> Future[Any]:
        if any(reward is method.reward for method in METHODS.values()):  # ours never wait
            return self._calls.call_here(reward, *arguments)
        # Signal handlers and many connections work only on the thread that began the run.
        where = {"start": self._done.put} if self._calls.concurrency == 1 else {}
        return self._calls.submit(label, reward, *arguments, **where)

    def wake(self, *_: object) -> None:
        """Make `next_scored` return."""
        self._done.put(lambda: None)

    def next_scored(self, patience: float | None) -> list[tuple[Episode, Record]]:
        """The episodes of one call that has ended, with their scores; none if no call ends in time."""
        try:
            future = self._done.get(timeout=patience)
        except Empty:
            return []
        if callable(future):
            future()
            return []
        (agent, episodes), result = self._running.pop(future), future.result()
        results = _one_each(result, len(episodes)) if isinstance(agent.reward, GroupReward) else [result]
        return [
            (each, scores_of(own, each, agent.method)) for each, own in zip(episodes, results, strict=True)
        ]

    def close(self) -> None:
        for future in self._running:
            future.cancel()


def score_groups(groups: Sequence[tuple[Agent, Sequence[Episode]]], calls: CallPool) -> list[Record]:
    """The scores of episodes that have all finished, in their order."""
    with closing(PendingRewards(calls)) as pending:
        for agent, group in groups:
            for episode in group:
                pending.submit(agent, episode, group)
        scores: dict[int, Record] = {}
        while pending:
            scores |= {id(episode): own for episode, own in pending.next_scored(None)}
    return [scores[id(episode)] for _, group in groups for episode in group]


def _one_each(results: object, count: int) -> Collection[object]:
    if isinstance(results, Collection) and not isinstance(results, Mapping | str) and len(results) == count:
        return results
    raise UserError(
        f"a group reward must give a result for each of its {count} episodes, not {results!r:.200}"
    )
