"""Episodes for the warm start, from question decompositions.

The method's own agent plays them, with a script in place of the model, so their contexts are exactly those
that it will meet in RL.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import replace

from srr1_jax.agents import Environment, find_method, recite
from srr1_jax.agents.answers import contains_answer
from srr1_jax.agents.environment import Fact
from srr1_jax.config import Config, split_list
from srr1_jax.data import read_questions
from srr1_jax.episode import Episode, Hop, Passage, Question
from srr1_jax.errors import UserError
from srr1_jax.model.tokenizer import Tokenizer
from srr1_jax.retrieval import Retriever

SENTENCE_END = re.compile(r"(?<=[^A-Z][.!?])\s+(?=[^a-z])")  # not after an initial
EVIDENCE_WORDS = 30


def demonstration_questions(config: Config, training: Sequence[Question]) -> list[Question]:
    def usable(questions: Sequence[Question]) -> list[Question]:
        return [
            question
            for question in questions
            if 0 < len(question.hops) <= config.agent.max_searches
            and all(hop.support for hop in question.hops)
        ]

    if not find_method(config.method).demonstrate:
        raise UserError(f"method {config.method} has no demonstrations: set warm_start.steps=0")
    named = [q for source in split_list(config.warm_start.data) for q in read_questions(source)]
    chosen = usable(named) if named else usable(training) or usable(read_questions("builtin:train"))
    if not chosen:
        raise UserError(
            "the warm start has no question whose decomposition has its paragraphs and at most "
            f"agent.max_searches={config.agent.max_searches} steps; see warm_start.data"
        )
    return chosen


def demonstration(
    question: Question, config: Config, prompt: str, tokenizer: Tokenizer, retriever: Retriever
) -> Episode:
    method, top_k = find_method(config.method), config.retriever.top_k
    assert method.demonstrate
    facts, results = [], []
    found = retriever.search([hop.question for hop in question.hops], top_k)
    for hop, passages in zip(question.hops, found, strict=True):
        # The supporting paragraph must be among the results, and its evidence must survive their cut.
        evidence, support = _support(hop, words=config.agent.document_tokens // top_k // 2)
        others = [passage for passage in passages if evidence not in passage.text][: top_k - 1]
        ranks = [rank for rank, passage in enumerate(passages) if evidence in passage.text]
        others.insert(ranks[0] if ranks else random.Random(hop.question).randrange(top_k), support)
        facts.append(Fact(hop.question, evidence, hop.answer))
        results.append(others)

    script = method.demonstrate(facts, question.answers[0])
    episode = Episode(question, config.method)
    steps = Environment(episode, prompt, tokenizer, config.agent).play(method)
    recite(steps, map(tokenizer.encode, script), lambda _: results.pop(0) if results else [])
    # `loss.documents` is for RL. The warm start always takes the exact gradient.
    return replace(episode, turns=[replace(turn, documents=()) for turn in episode.turns])


def _support(hop: Hop, words: int) -> tuple[str, Passage]:
    """The sentence that holds the hop's answer, and its paragraph from at most `words` before its end."""
    assert hop.support
    sentences = SENTENCE_END.split(hop.support.text)
    sentence = next((s for s in sentences if contains_answer(s, [hop.answer])), sentences[0])
    evidence = sentence.split(" ")
    while len(evidence) > min(words, EVIDENCE_WORDS):
        evidence = evidence[:-1] if contains_answer(" ".join(evidence[:-1]), [hop.answer]) else evidence[1:]
    before, found, after = hop.support.text.partition(" ".join(evidence))
    lead = before.split(" ")
    kept = " ".join(lead[max(0, len(lead) - 1 - (words - len(evidence))) :])
    return found, Passage(hop.support.title, kept + found + after)
