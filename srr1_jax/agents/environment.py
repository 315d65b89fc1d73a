"""What an agent is, and what it can do. The environment keeps the episode's record and its limits."""

import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, NoReturn

from srr1_jax.agents.answers import boxed_prediction
from srr1_jax.agents.documents import Render, fit_passages
from srr1_jax.config import AgentConfig, Config
from srr1_jax.episode import Episode, Passage, Segment, Turn
from srr1_jax.model.tokenizer import Tokenizer


class Generate(NamedTuple):
    """Answered with a `Turn`."""

    context: Sequence[int]
    stops: tuple[str, ...]
    max_tokens: int


class Search(NamedTuple):
    """Answered with a list of passages."""

    query: str


Steps = Generator[Generate | Search, Any, None]
# A number, or a mapping with "reward" and any parts to log beside it.
Reward = Callable[[Episode, Config], float | Mapping[str, float]]


class Reply(NamedTuple):
    text: str
    ids: list[int]  # what to go on from
    stop: str | None  # None when the model ended its turn


class Retrieved(int):
    """A document's token id. It stays marked however an agent slices and joins its context."""

    __slots__ = ()


_retrieved = cache(Retrieved)  # one object for each id: making them anew costs a third as much as tokenising


class Shown(NamedTuple):
    text: str
    ids: list[int]


class Fact(NamedTuple):
    """One search of a demonstration."""

    query: str
    evidence: str
    answer: str


@dataclass(frozen=True)
class Method:
    run: Callable[["Environment"], Steps]
    prompt: str
    predict: Callable[[Episode], str] = boxed_prediction
    reward: Reward | None = None
    # The policy's turns in a good episode, from its searches and answer; for the warm start.
    demonstrate: Callable[[Sequence[Fact], str], list[str]] | None = None


class CutOff(Exception):
    """A limit ended the episode."""


class Environment:
    def __init__(self, episode: Episode, prompt: str, tokenizer: Tokenizer, limits: AgentConfig) -> None:
        self.episode, self.prompt, self.tokenizer, self.limits = episode, prompt, tokenizer, limits
        self.question = episode.question.text
        self._spent = 0  # prompt, sampled and inserted tokens, dropped ones included
        self._warned = False

    def play(self, method: Method) -> Steps:
        with suppress(CutOff):
            yield from method.run(self)

    def chat(self, user: str, system: str | None = None) -> list[int]:
        return self.tokenizer.chat(system, user)

    def generate(
        self, context: Sequence[int], *stops: str, most: int = 0
    ) -> Generator[Generate, Turn, Reply]:
        """Sample after `context`, up to a stop string, an end id or, if given, `most` tokens.

        Running into one of the config's limits first ends the episode.
        """
        self._spent = max(self._spent, len(context))
        budget = min(self.limits.max_tokens - self._spent, self.limits.turn_tokens)
        if budget <= 0:
            self.cut_off()
        turn = yield Generate(list(context), stops, min(budget, most or budget))
        self.episode.turns.append(replace(turn, documents=_retrieved_spans(context)))
        self._spent += len(turn.sampled)
        ids = turn.sampled.tolist()
        ended = ids[-1] in self.tokenizer.end_ids
        reply = self._reply(ids[:-1] if ended else ids, stops)
        self.episode.segments.append(Segment("policy", reply.text))
        if reply.stop is None and not ended and len(ids) != most:
            self.cut_off()
        return reply

    def search(self, query: str) -> Generator[Search, list[Passage], list[Passage]]:
        return (yield Search(query))

    def show(self, passages: Sequence[Passage], render: Render) -> Shown:
        """Record a search's passages, cut to the token budget, and give them as text and as ids."""
        budget = min(self.limits.document_tokens, self.limits.max_tokens - self._spent)
        shown, ids = fit_passages(passages, render, budget, self.tokenizer)
        self.episode.segments.append(Segment("retriever", passages=shown))
        self._spent += len(ids)
        return Shown(render(shown), list(map(_retrieved, ids)))

    def notify(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text)
        self.episode.segments.append(Segment("notice", text))
        self._spent += len(ids)
        return ids

    def serve(self, query: str, render: Render, notice: str) -> Generator[Search, list[Passage], list[int]]:
        """Ids of the results. One query past the limit gets the `notice`, and the next ends the episode."""
        if self.episode.searches < self.limits.max_searches:
            return self.show((yield from self.search(query)), render).ids
        if self._warned:
            self.cut_off()
        self._warned = True
        return self.notify(notice)

    def cut_off(self) -> NoReturn:
        self.episode.truncated = True
        raise CutOff

    def _reply(self, ids: list[int], stops: Sequence[str]) -> Reply:
        spelled = self.tokenizer.to_bytes(ids)
        found = [(spelled.find(s.encode()) + len(s.encode()), s) for s in stops if s.encode() in spelled]
        end, stop = min(found, default=(len(spelled), None))
        if spelled[end:].strip():
            # The last token ran past the stop. It is scored as sampled; we go on from its trimmed bytes.
            kept = spelled[len(spelled) - len(self.tokenizer.token_bytes[ids[-1]]) : end]
            ids, spelled = ids[:-1] + self.tokenizer.encode_bytes(kept), spelled[:end]
        return Reply(spelled.decode(errors="replace"), ids, stop)


def _retrieved_spans(context: Sequence[int]) -> tuple[tuple[int, int], ...]:
    spans, end = [], 0
    for kind, run in itertools.groupby(context, type):
        start, end = end, end + len(list(run))
        if kind is Retrieved:
            spans.append((start, end))
    return tuple(spans)
