"""Episodes for the warm start, from question decompositions, plain questions or saved episodes.

The method's own agent plays them, with a script in place of the model, so their contexts are exactly those
that it will meet in RL.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from operator import attrgetter

import numpy as np

from srr1_jax.agents import Agent
from srr1_jax.agents.answers import contains_answer, is_yes_or_no
from srr1_jax.data.solved import Solved
from srr1_jax.episode import Episode, Hop, Question
from srr1_jax.errors import UserError
from srr1_jax.model.tokenizer import Tokenizer
from srr1_jax.rollout.tools import SearchFunction
from srr1_jax.system.calls import CallPool
from srr1_jax.training.scripts import OTHER_METHOD, from_hops, from_saved

SURVEYED = 200
NOT_FOUND = "a corpus in which no search finds the answer"


class Demonstrations:
    """The warm start's questions, and their episodes. One that a limit would cut off is left out.

    Only playing a demonstration shows whether it fits, and that takes searches, so they are played as needed.
    """

    def __init__(
        self,
        agent: Agent,
        candidates: Sequence[Question],
        tokenizer: Tokenizer,
        search: SearchFunction,
        tools: CallPool,
    ) -> None:
        self._agent, self._tokenizer, self._search, self._tools = agent, tokenizer, search, tools
        solved = [each for each in candidates if isinstance(each, Solved)]
        others = [each for each in candidates if not isinstance(each, Solved)]
        if others and not agent.method.demonstrate:
            raise UserError(
                f"method {agent.name} has no demonstrations: set warm_start.steps=0, or name saved episodes "
                "in warm_start.data"
            )
        self._limits: dict[Question, str] = {}  # why each of those found not to fit is left out
        usable = [*solved, *(list(filter(is_decomposed, others)) or [replace(q, hops=()) for q in others])]
        self.questions = [q for q in usable if len(q.hops) <= agent.config.agent.max_searches]
        self._too_many_hops = len(usable) - len(self.questions)
        if not self.questions:
            raise self._none_fits()

    def survey(self) -> str:
        """A line that counts those left out, among at most `SURVEYED` of them. Raises if none fits."""
        sample = self.questions[:: math.ceil(len(self.questions) / SURVEYED)]
        misfits = [question for question in sample if not self._fitting(question)]
        if len(misfits) == len(sample):
            shortest = heapq.nsmallest(SURVEYED, self.questions, key=_length)
            if not any(map(self._fitting, shortest)):
                raise self._none_fits()
        notes = [f"{len(self.questions) + self._too_many_hops:,} demonstrations"]
        if self._too_many_hops:
            notes.append(f"{self._too_many_hops:,} left out by {self._setting('agent.max_searches')}")
        among = f" of {len(sample)} tried" if len(sample) < len(self.questions) else ""
        for limit, count in Counter(self._limits[question] for question in misfits).most_common():
            notes.append(f"{count}{among} left out by {self._setting(limit)}")
        return "; ".join(notes)

    def batch(self, chosen: Sequence[Question], seed: int, step: int) -> tuple[list[Episode], int]:
        """The episodes of `chosen`, and how many were left out. Others, drawn by `step`, replace those."""
        episodes = list(filter(None, map(self._fitting, chosen)))
        left_out = len(chosen) - len(episodes)
        order = np.random.RandomState([seed, step, 1]).permutation(len(self.questions))
        spares = (self.questions[index] for index in order if self.questions[index] not in chosen)
        episodes += islice(filter(None, map(self._fitting, spares)), left_out)
        if not episodes:
            raise self._none_fits()
        return episodes, left_out

    def _fitting(self, question: Question) -> Episode | None:
        if question in self._limits:
            return None
        if isinstance(question, Solved):
            episode = from_saved(question, self._agent, self._tokenizer, self._tools)
        elif hops := question.hops or self._one_hop(question):
            episode = from_hops(
                replace(question, hops=hops), self._agent, self._tokenizer, self._search, self._tools
            )
        else:
            episode = Episode(question, self._agent.name, truncated=True, limit=NOT_FOUND)
        if not episode.truncated:
            return episode
        self._limits[question] = episode.limit
        return None

    def _one_hop(self, question: Question) -> tuple[Hop, ...]:
        """A plain question as its own decomposition, if a search for it or its answer finds that answer.

        No passage states a yes or a no, so the question's best passage stands for one.
        """
        if is_yes_or_no(question):
            (best,) = self._search([question.text])
            return tuple(Hop(question.text, question.answers[0], passage) for passage in best[:1])
        queries = [question.text, f"{question.answers[0]} {question.text}"]
        found = chain(*self._search(queries))
        hops = (
            Hop(question.text, answer, passage)
            for passage in found
            for answer in question.answers
            if contains_answer(passage.text, [answer])
        )
        return tuple(islice(hops, 1))

    def _setting(self, limit: str) -> str:
        if limit.startswith("agent."):
            return f"{limit}={attrgetter(limit)(self._agent.config)}"
        return limit or f"method {self._agent.name}"

    def _none_fits(self) -> UserError:
        if set(self._limits.values()) == {NOT_FOUND}:
            return UserError(
                "no search finds the answer to any question, so the warm start has nothing to show: check "
                "retriever.corpus, or use generated questions with warm_start.data=builtin:train"
            )
        if set(self._limits.values()) == {OTHER_METHOD}:
            return UserError(
                f"no episode of warm_start.data plays out under method {self._agent.name} "
                "as it was saved; use the method that made them"
            )
        limits = sorted(set(self._limits.values()) - {NOT_FOUND, OTHER_METHOD}) or ["agent.max_searches"]
        return UserError(
            f"the warm start's demonstrations do not fit {' and '.join(map(self._setting, limits))}: "
            "raise that, or set warm_start.steps=0"
        )


def is_decomposed(question: Question) -> bool:
    """Whether the question has the steps and the paragraphs from which a demonstration is made."""
    return bool(question.hops) and all(hop.support for hop in question.hops)


def _length(question: Question) -> tuple[int, int]:
    return len(question.hops), len(question.text) + sum(len(hop.question) for hop in question.hops)
