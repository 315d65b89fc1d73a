"""What an agent is, and what it can do. The environment keeps the episode's record and its limits."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

from srr1_jax.agents.answers import boxed_prediction
from srr1_jax.agents.documents import Render, fit_passages
from srr1_jax.agents.spans import DocumentFinder
from srr1_jax.agents.terms import Term
from srr1_jax.config import AgentConfig, Config
from srr1_jax.episode import Episode, Passage, Segment, Turn
from srr1_jax.model.tokenizer import Tokenizer, unquote


class Generate(NamedTuple):
    """An agent's request to sample after a context. The answer is a `Turn`."""

    context: Sequence[int]
    stops: tuple[str, ...]
    max_tokens: int


class Search(NamedTuple):
    """An agent's request to search. The answer is a list of passages."""

    query: str


class ToolCall(NamedTuple):
    """Answered with what `function()` returns."""

    label: str  # for messages
    function: Callable[[], object]


Steps = Generator[Generate | Search | ToolCall, Any]
# A number, or a mapping with "reward", any parts to log beside it, and perhaps its "terms".
Reward = Callable[[Episode, Config], float | Mapping[str, float | Sequence[Term]]]


class Reply(NamedTuple):
    """What the policy wrote in one turn."""

    text: str
    ids: list[int]  # what to go on from
    stop: str | None  # None when the model ended its turn


class Documents(NamedTuple):
    """A search's passages, rendered for a context."""

    text: str
    ids: list[int]


class Fact(NamedTuple):
    """One search of a demonstration."""

    query: str
    evidence: str
    answer: str


def with_plans(findings: Sequence[str]) -> list[str]:
    """A demonstration's thoughts: the first, and one for each search's finding. Each counts what is left.

    Without that count, a small model cannot tell when to stop, and searches as often for every question.

    >>> with_plans(["That gives Oslo.", "That gives Norway."])
    ['I need to search twice.', 'That gives Oslo. I need to search.', 'That gives Norway.']
    """
    times = {1: "", 2: " twice"}
    plans = [f"I need to search{times.get(left, f' {left} times')}." for left in range(len(findings), 0, -1)]
    return [f"{found} {plan}".strip() for found, plan in zip(["", *findings], [*plans, ""], strict=True)]


@dataclass(frozen=True)
class Method:
    """An agent with its prompt, the way to read its answer, and its reward."""

    run: Callable[[Environment], Steps]
    prompt: str
    predict: Callable[[Episode], str] = boxed_prediction
    reward: Reward | None = None
    # The policy's turns in a good episode, from its searches and answer; for the warm start.
    demonstrate: Callable[[Sequence[Fact], str], list[str]] | None = None


class CutOff(Exception):
    """A limit ended the episode."""


class Environment:
    """What an agent calls to generate, search and use tools during one episode.

    The question and the passages reach an agent quoted, so they stay text wherever it puts them.
    """

    def __init__(
        self,
        episode: Episode,
        prompt: str,
        tokenizer: Tokenizer,
        limits: AgentConfig,
        options: Mapping[str, Any] = {},
    ) -> None:
        self.options = options
        self.episode, self.prompt, self.tokenizer, self.limits = episode, prompt, tokenizer, limits
        self.question = tokenizer.quote(episode.question.text)
        self._spent = 0  # prompt, sampled and inserted tokens, dropped ones included
        self._warned = False
        self._documents = DocumentFinder()
        self._last_prompt: list[int] = []

    def play(self, method: Method) -> Steps:
        with suppress(CutOff):
            yield from method.run(self)

    def chat(self, user: str, system: str | None = None, think: bool = True) -> list[int]:
        """The ids of a prompt. Without `think`, a thought that the template opens is closed at once."""
        ids = self.tokenizer.chat(system, user, think)
        if not think and opened_thought(ids, self.tokenizer):
            ids += self.tokenizer.encode("</think>\n\n")
        if self.episode.searches:  # this prompt may hold passages, and the question may repeat their words
            for question in (self.question, f" {self.question}"):
                self._documents.add_other(self.tokenizer.encode(question))
        self._last_prompt = list(ids)
        return ids

    def generate(
        self, context: Sequence[int], *stops: str, most: int = 0
    ) -> Generator[Generate, Turn, Reply]:
        """Sample after `context`, up to a stop string, an end id or, if given, `most` tokens.

        Running into one of the config's limits first ends the episode.
        """
        context = list(context)
        self._spent = max(self._spent, len(context))
        budget, limit = min(
            (self.limits.max_tokens - self._spent, "agent.max_tokens"),
            (self.limits.turn_tokens, "agent.turn_tokens"),
        )
        if budget <= 0:
            self.cut_off(limit)
        turn = yield Generate(context, stops, min(budget, most or budget))
        self.episode.turns.append(replace(turn, documents=self._documents.spans(turn.context)))
        self.episode.dropped = sorted(self._documents.dropped)
        self._spent += len(turn.sampled)
        ids = turn.sampled.tolist()
        ended = ids[-1] in self.tokenizer.end_ids
        reply = self._reply(ids[:-1] if ended else ids, stops)
        self._documents.add_other(reply.ids)
        # The record holds a thought from its opening tag, so that its text alone can be scored.
        opening = opened_thought(self._last_prompt, self.tokenizer) if context == self._last_prompt else ""
        self.episode.segments.append(Segment("policy", opening + reply.text))
        if reply.stop is None and not ended and len(ids) != most:
            self.cut_off(limit)
        return reply

    def call(
        self, function: Callable[..., object], /, *arguments: object, **keywords: object
    ) -> Generator[ToolCall, Any, Any]:
        """Run a tool, plain or async, while other episodes decode. Text that it returns comes back quoted."""

        def plain(value: object) -> object:
            return unquote(value) if isinstance(value, str) else value

        bound = partial(function, *map(plain, arguments), **{k: plain(v) for k, v in keywords.items()})
        result = yield ToolCall(f"tool {getattr(function, '__name__', type(function).__name__)}", bound)
        return self.tokenizer.quote(result) if isinstance(result, str) else result

    def search(self, query: str) -> Generator[Search, list[Passage], list[Passage]]:
        return _edited((yield Search(unquote(query))), self.tokenizer.quote)

    def show(self, passages: Sequence[Passage], render: Render) -> Documents:
        """Record a search's passages, cut to the token budget, and give them as text and as ids."""

        def render_quoted(shown: Sequence[Passage]) -> str:
            return render(_edited(shown, self.tokenizer.quote))

        budget = min(self.limits.document_tokens, self.limits.max_tokens - self._spent)
        shown, ids = fit_passages(_edited(passages, unquote), render_quoted, budget, self.tokenizer)
        self.episode.segments.append(Segment("retriever", passages=shown))
        self._spent += len(ids)
        self._documents.add_document(len(self.episode.segments) - 1, ids)
        return Documents(render_quoted(shown), ids)

    def notify(self, text: str) -> list[int]:
        ids = self.tokenizer.encode(text)
        self.episode.segments.append(Segment("notice", unquote(text)))
        self._documents.add_other(ids)
        self._spent += len(ids)
        return ids

    def serve(self, query: str, render: Render, notice: str) -> Generator[Search, list[Passage], list[int]]:
        """Ids of the results. One query past the limit gets the `notice`, and the next ends the episode."""
        if self.episode.searches < self.limits.max_searches:
            return self.show((yield from self.search(query)), render).ids
        if self._warned:
            self.cut_off("agent.max_searches")
        self._warned = True
        return self.notify(notice)

    def cut_off(self, limit: str = "") -> NoReturn:
        """End the episode. `limit` names the setting that it ran into."""
        self.episode.truncated, self.episode.limit = True, limit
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


def opened_thought(prompt: Sequence[int], tokenizer: Tokenizer) -> str:
    """The `<think>` and white space with which some chat templates end a prompt; else nothing."""
    opening = re.search(rb"<think>\s*\Z", tokenizer.to_bytes(prompt[-16:]))
    return opening[0].decode() if opening else ""


def _edited(passages: Sequence[Passage], edit: Callable[[str], str]) -> list[Passage]:
    return [Passage(edit(passage.title), edit(passage.text)) for passage in passages]
