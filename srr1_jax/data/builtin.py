"""A small invented encyclopedia, with questions of one to three hops in MuSiQue's format.

Training and test are two worlds that share their wording and no name. A source whose name ends in `@1`
is as version 0.1.0 had it, without the one-hop questions.
"""

import random
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from srr1_jax.config.lists import FIRST_EDITION
from srr1_jax.data import wording
from srr1_jax.data.wording import KINDS, RELATIONS, Relation
from srr1_jax.system.json_types import JsonObject

SIDES = {"builtin:train": ("train",), "builtin:test": ("test",), "builtin:corpus": ("train", "test")}
SOURCES = (*SIDES, *(name + FIRST_EDITION for name in SIDES))
SEED = 0
ENTITIES = {"train": 1600, "test": 400}
QUESTIONS = {"train": 2000, "test": 300}  # of two and three hops
THREE_HOP_SHARE = 0.3  # of those. As many again have one hop
MENTION_SHARE = 0.3  # of passages, which then hold a name that is not the answer
NAMESAKE_SHARE = 0.2  # of entities


class _Dice:
    """Random choices that use only `random()`, whose sequence is the same in every version of Python."""

    def __init__(self, seed: int) -> None:
        self._next = random.Random(seed).random

    def chance(self, probability: float) -> bool:
        return self._next() < probability

    def pick[T](self, options: Sequence[T]) -> T:
        return options[int(self._next() * len(options))]

    def shuffled[T](self, items: Sequence[T]) -> list[T]:
        return sorted(items, key=lambda _: self._next())


class _Fact(NamedTuple):
    subject: str
    relation: Relation
    object: str
    text: str


def records(source: str) -> tuple[list[JsonObject], list[JsonObject]]:
    """The source's questions and its passages."""
    questions, passages = zip(*map(_world, SIDES[source.removesuffix(FIRST_EDITION)]), strict=True)
    fewest = 2 if source.endswith(FIRST_EDITION) else 1
    asked = [row for side in questions for row in side if len(row["question_decomposition"]) >= fewest]
    return asked, [row for side in passages for row in side]


@cache
def _world(side: str) -> tuple[list[JsonObject], list[JsonObject]]:
    names = [start + end for start in wording.NAME_STARTS.split() for end in wording.NAME_ENDS.split()]
    names = _Dice(SEED).shuffled(sorted(set(names)))
    # The two sides draw from opposite ends of one list.
    names = names[: ENTITIES[side]] if side == "train" else names[-ENTITIES[side] :]
    dice = _Dice(SEED + 1 + list(ENTITIES).index(side))
    cycle = [kind for kind, words in KINDS.items() for _ in range(words.share)]
    kinds = {name: cycle[number % len(cycle)] for number, name in enumerate(names)}
    members = {kind: [name for name in names if kinds[name] == kind] for kind in KINDS}
    facts = {
        name: [_fact(dice, name, relation, members) for relation in RELATIONS if relation.subject == kind]
        for name, kind in kinds.items()
    }
    passages = [{"title": name, "text": fact.text} for name in names for fact in facts[name]]
    for name, kind in kinds.items():
        if dice.chance(NAMESAKE_SHARE):
            title = dice.pick(KINDS[kind].namesakes).format(name)
            passages.append({"title": title, "text": dice.pick(wording.NAMESAKE_TEXTS).format(title)})
    chains = _chains(dice, facts, QUESTIONS[side])
    questions = [_question(dice, f"{side}_{number}", chain, facts) for number, chain in enumerate(chains)]
    passages = dice.shuffled(passages)
    # These are drawn last, so that all else is as in the first edition.
    singles = dice.shuffled([fact for name in names for fact in facts[name]])
    for fact in singles[: round(THREE_HOP_SHARE * len(chains))]:
        place = dice.pick(range(len(questions)))
        questions.insert(place, _question(dice, f"{side}_{len(questions)}", [fact], facts))
    return questions, passages


def _other(dice: _Dice, names: list[str], *taken: str) -> str:
    while (name := dice.pick(names)) in taken:
        pass
    return name


def _fact(dice: _Dice, subject: str, relation: Relation, members: dict[str, list[str]]) -> _Fact:
    """A random fact about `subject`. Its passage is a sentence that states it and an irrelevant one."""
    target = _other(dice, members[relation.object], subject)
    kind = KINDS[relation.subject]
    aside = dice.pick(kind.mentions if dice.chance(MENTION_SHARE) else kind.remarks).format(
        _other(dice, members[relation.subject], subject, target),
        trait=dice.pick(wording.TRAITS),
        goods=dice.pick(wording.GOODS),
    )
    sentence = dice.pick(relation.facts).format(s=subject, o=target)
    return _Fact(subject, relation, target, f"{sentence} {aside}")


def _chains(dice: _Dice, facts: dict[str, list[_Fact]], count: int) -> list[list[_Fact]]:
    """Distinct walks from fact to fact, on which no entity and no relation comes twice."""
    names = list(facts)
    chains: dict[tuple[str, ...], list[_Fact]] = {}
    while len(chains) < count:
        hops = 3 if len(chains) < THREE_HOP_SHARE * count else 2
        chain = [dice.pick(facts[dice.pick(names)])]
        while len(chain) < hops:
            chain.append(dice.pick(facts[chain[-1].object]))
        entities = (chain[0].subject, *(fact.object for fact in chain))
        if len(set(entities)) == hops + 1 and len({fact.relation for fact in chain}) == hops:
            chains[entities] = chain
    return dice.shuffled(list(chains.values()))


def _question(dice: _Dice, name: str, chain: list[_Fact], facts: dict[str, list[_Fact]]) -> JsonObject:
    paragraphs = dice.shuffled([fact for step in chain for fact in facts[step.subject]])
    steps, phrase = [], chain[0].subject
    for number, fact in enumerate(chain):
        # Only a bare name reads well inside a clause or a possessive, so later phrases end in their gap.
        is_middle = 0 < number < len(chain) - 1
        asks = [pair for pair in fact.relation.asks if not is_middle or pair[1].endswith("{}")]
        ask, stand_in = dice.pick(asks)
        question, phrase = ask.format(phrase), stand_in.format(phrase)
        steps.append(
            {
                "id": number,
                "question": ask.format(f"#{number}" if number else fact.subject),
                "answer": fact.object,
                "paragraph_support_idx": paragraphs.index(fact),
            }
        )
    return {
        "id": f"{len(chain)}hop__{name}",
        "paragraphs": [
            {"idx": index, "title": fact.subject, "paragraph_text": fact.text, "is_supporting": fact in chain}
            for index, fact in enumerate(paragraphs)
        ],
        "question": question,
        "question_decomposition": steps,
        "answer": chain[-1].object,
        "answer_aliases": [],
        "answerable": True,
    }
