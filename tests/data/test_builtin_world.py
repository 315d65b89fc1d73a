import re
from collections import Counter
from statistics import mean

import pytest

from srr1_jax.config import RetrieverConfig
from srr1_jax.data import fingerprint, read_passages, read_questions
from srr1_jax.retrieval import open_retriever


def passages(source):
    return list(read_passages(source, 100))


def words(text):
    return set(re.findall(r"\w+", text))


@pytest.mark.parametrize(("source", "count"), [("builtin:train", 2000), ("builtin:test", 300)])
def test_each_question_is_a_chain_of_facts_in_its_own_corpus(source, count):
    questions, corpus = read_questions(source), set(passages(source))
    assert len({question.text for question in questions}) == len({question.id for question in questions})
    hops = Counter(len(question.hops) for question in {each.text: each for each in questions}.values())
    assert hops == {1: count * 3 // 10, 2: count * 7 // 10, 3: count * 3 // 10}
    assert {len(question.hops) for question in questions[:20]} == {1, 2, 3}
    for question in questions:
        subject = question.hops[0].support.title
        assert subject in words(question.text)
        for hop in question.hops:
            assert hop.support in corpus and hop.support.title == subject and subject in words(hop.question)
            assert {subject, hop.answer} <= words(hop.support.text.split(". ")[0])
            assert hop.answer not in words(question.text)
            subject = hop.answer
        assert question.answers == (subject,)


def test_no_test_entity_appears_in_training():
    hops = [hop for question in read_questions("builtin:test") for hop in question.hops]
    entities = {name for hop in hops for name in (hop.support.title, hop.answer)}
    assert not entities & words(f"{read_questions('builtin:train')} {passages('builtin:train')}")
    assert passages("builtin:corpus") == passages("builtin:train") + passages("builtin:test")


def test_the_world_is_the_same_everywhere():
    # Scores on it stay comparable only while this holds. Change it together with the generator.
    assert fingerprint("builtin:corpus").startswith("cc8193181fbd173b")
    assert fingerprint("builtin:corpus@1").startswith("e188052e3c959a13")


def test_the_first_edition_lacks_only_the_one_hop_questions():
    longer = [question for question in read_questions("builtin:test") if len(question.hops) > 1]
    assert read_questions("builtin:test@1") == longer
    assert passages("builtin:test@1") == passages("builtin:test")


def test_sub_questions_mostly_find_their_fact_and_whole_questions_do_not():
    retriever = open_retriever(RetrieverConfig(corpus="builtin:corpus"))
    questions = read_questions("builtin:test")
    hops = [hop for question in questions for hop in question.hops]
    found = retriever.search([hop.question for hop in hops], 2)
    assert 0.85 < mean(hop.support in best for hop, best in zip(hops, found, strict=True)) < 0.95
    questions = [question for question in questions if len(question.hops) > 1]
    found = retriever.search([question.text for question in questions], 2)
    assert mean(q.answers[0] in words(str(best)) for q, best in zip(questions, found, strict=True)) < 0.03
