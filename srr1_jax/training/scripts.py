"""A demonstration as an episode: the method's own agent plays it, with a script in place of the model.

So its contexts are exactly those that the policy will meet in RL.
"""

import random
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from srr1_jax.agents import METHODS, Agent, Generate, Search, Steps, ToolCall
from srr1_jax.agents.answers import contains_answer
from srr1_jax.agents.environment import Fact, opened_thought
from srr1_jax.config.loading import share_a_prompt
from srr1_jax.data.solved import Solved
from srr1_jax.episode import Episode, Hop, Passage, Question, Segment, Turn
from srr1_jax.model.tokenizer import Tokenizer
from srr1_jax.rollout.tools import SearchFunction
from srr1_jax.system.calls import CallPool

SENTENCE_END = re.compile(r"(?<=[^A-Z][.!?])\s+(?=[^a-z])")  # not after an initial
EVIDENCE_WORDS = 30
OTHER_METHOD = "a method that plays them otherwise"


def from_hops(
    question: Question, agent: Agent, tokenizer: Tokenizer, search: SearchFunction, tools: CallPool
) -> Episode:
    """The method's idea of a good episode, with a search for each step of the question's decomposition."""
    top_k, facts, results = agent.config.retriever.top_k, [], []
    for hop, passages in zip(question.hops, search([hop.question for hop in question.hops]), strict=True):
        # The supporting paragraph must be among the results, and its evidence must survive their cut.
        evidence, support = _support(hop, words=agent.config.agent.document_tokens // top_k // 2)
        others = [passage for passage in passages if evidence not in passage.text][: top_k - 1]
        ranks = [rank for rank, passage in enumerate(passages) if evidence in passage.text]
        others.insert(ranks[0] if ranks else random.Random(hop.question).randrange(top_k), support)
        facts.append(Fact(*map(tokenizer.quote, (hop.question, evidence, hop.answer))))
        results.append(others)
    assert agent.method.demonstrate
    script = agent.method.demonstrate(facts, tokenizer.quote(question.answers[0]))
    return _play(question, agent, tokenizer, tools, script, results)


def from_saved(saved: Solved, agent: Agent, tokenizer: Tokenizer, tools: CallPool) -> Episode:
    """A saved episode under this run's prompt, tokenizer and limits. It counts as cut off if it changes."""
    if saved.method in METHODS and agent.name in METHODS and not share_a_prompt(saved.method, agent.name):
        return Episode(saved, agent.name, truncated=True, limit=OTHER_METHOD)
    script = [segment.text for segment in saved.segments if segment.source == "policy"]
    # An agent that asks for the empty last turn has gone on past the saved episode's end.
    episode = _play(saved, agent, tokenizer, tools, [*script, ""], _searches(saved.segments))
    if episode.truncated:
        return episode
    if _outline(episode.segments) != _outline(saved.segments):
        return replace(episode, truncated=True, limit=OTHER_METHOD)
    # An answer that the cut took out of the passages would be learnt as an invention.
    for shown, found in zip(_searches(episode.segments), _searches(saved.segments), strict=True):
        if _holds_answer(found, saved) and not _holds_answer(shown, saved):
            return replace(episode, truncated=True, limit="agent.document_tokens")
    return episode


def teacher_force(
    steps: Steps, reply: Callable[[Generate], Sequence[int]], tool: Callable[[Search | ToolCall], object]
) -> None:
    """Take the ids that `reply` gives as sampled, with no log-probs. It may end that with StopIteration."""
    answer: object = None
    with suppress(StopIteration):
        while True:
            request = steps.send(answer)
            if isinstance(request, Generate):
                ids = np.array(reply(request)[: request.max_tokens], np.int32)
                answer = Turn(np.array(request.context, np.int32), ids, np.zeros(0, np.float32))
            else:
                answer = tool(request)


def _play(
    question: Question,
    agent: Agent,
    tokenizer: Tokenizer,
    tools: CallPool,
    script: Iterable[str],
    results: Iterable[Sequence[Passage]],
) -> Episode:
    """The policy says the texts of `script`, and its searches find `results`. Other tools really run."""
    texts, found, episode = iter(script), iter(results), Episode(question, agent.name)

    def reply(request: Generate) -> list[int]:
        text = next(texts)
        if opening := opened_thought(request.context, tokenizer):
            text = text.removeprefix(opening).removeprefix("<think>")
        has_stop = any(stop in text for stop in request.stops)
        return tokenizer.encode(text) + ([] if has_stop else [tokenizer.end_of_turn])

    def answer(request: Search | ToolCall) -> object:
        if isinstance(request, Search):
            return list(next(found, []))
        return tools.submit(request.label, request.function).result()

    teacher_force(agent.play(episode, tokenizer), reply, answer)
    # `loss.documents` is for RL. The warm start always takes the exact gradient.
    return replace(episode, turns=[replace(turn, documents=()) for turn in episode.turns])


def _searches(segments: Iterable[Segment]) -> list[tuple[Passage, ...]]:
    return [segment.passages for segment in segments if segment.source == "retriever"]


def _outline(segments: Iterable[Segment]) -> list[tuple[str, str]]:
    """All but the passages and the white space, which another template or budget may change."""
    return [(segment.source, "".join(segment.text.removeprefix("<think>").split())) for segment in segments]


def _holds_answer(passages: Iterable[Passage], question: Question) -> bool:
    return any(contains_answer(passage.text, question.answers) for passage in passages)


def _support(hop: Hop, words: int) -> tuple[str, Passage]:
    """The sentence that holds the hop's answer, and its paragraph from at most `words` before its end."""
    assert hop.support
    sentences = SENTENCE_END.split(hop.support.text)

    def holds_answer(text: str) -> bool:
        return contains_answer(text, [hop.answer])

    sentence = next(filter(holds_answer, sentences), sentences[0])
    evidence = sentence.split(" ")
    while len(evidence) > min(words, EVIDENCE_WORDS):
        needs_last = holds_answer(" ".join(evidence)) and not holds_answer(" ".join(evidence[:-1]))
        evidence = evidence[1:] if needs_last else evidence[:-1]
    before, found, after = hop.support.text.partition(" ".join(evidence))
    lead = before.split(" ")
    kept = " ".join(lead[max(0, len(lead) - 1 - (words - len(evidence))) :])
    return found, Passage(hop.support.title, kept + found + after)
