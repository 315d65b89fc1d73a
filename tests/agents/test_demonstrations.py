"""Which demonstrations a step of the warm start gets."""

from functools import partial

import pytest
import tiny

from srr1_jax.agents import METHODS
from srr1_jax.config import load_config
from srr1_jax.episode import Hop, Passage, Question
from srr1_jax.errors import UserError
from srr1_jax.model.tokenizer import Tokenizer
from srr1_jax.run.registry import Registry
from srr1_jax.training.demonstrations import SURVEYED, Demonstrations


def question(number, fits=True, hops=1):
    hop = Hop("river " * (1 if fits else 80), "Tarn", Passage("river", "Its river is Tarn."))
    return Question(str(number), "Which river", ("Tarn",), (hop,) * hops)


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    tokenizer = Tokenizer(tiny.write_tokenizer(tmp_path_factory.mktemp("tokenizer")), [])

    def make(questions, retriever=None, **overrides):
        config = load_config(None, {"agent.turn_tokens": 48} | overrides)
        search = partial((retriever or tiny.FixedRetriever()).search, top_k=config.retriever.top_k)
        return Demonstrations(
            Registry().agent(config.method, config, "Search."), questions, tokenizer, search, None
        )

    return make


def ids(batch):
    return [int(episode.question.id) for episode in batch[0]]


def test_those_past_a_limit_are_counted_and_replaced_by_step(make):
    questions = [question(number, fits=number % 2 == 0) for number in range(40)]
    used = make([*questions, question(40, hops=6), Question("41", "Bare")])
    assert used.survey() == (
        "41 demonstrations; 1 left out by agent.max_searches=5; 20 left out by agent.turn_tokens=48"
    )
    batches = [used.batch(questions[:6], 0, step) for step in (1, 2)]
    for episodes, left_out in batches:
        assert (len({episode.question.id for episode in episodes}), left_out) == (6, 3)
        assert all(episode.policy_texts()[-1].endswith("</answer>") for episode in episodes)
    assert ids(batches[0]) != ids(batches[1]) == ids(make(questions).batch(questions[:6], 0, 2))
    assert ids(used.batch(questions[8::-4], 0, 1)) == [8, 4, 0]


def test_starting_plays_few_and_finds_the_one_that_fits(make):
    retriever = tiny.FixedRetriever()
    many = make([question(number, fits=number == 7) for number in range(20_000)], retriever)
    assert "200 of 200 tried left out" in many.survey()
    assert len(retriever.queries) <= 2 * SURVEYED
    few = make([question(number, fits=number == 7) for number in range(9)])
    assert ids(few.batch(few.questions[:4], 0, 1)) == [7]


def test_plain_questions_are_demonstrated_with_the_passages_that_hold_their_answers(make):
    questions = [Question("0", "Who is mayor?", ("Mr Odo", "Odo")), Question("1", "Which sea?", ("Red",))]
    used = make(questions)
    assert used.survey() == "2 demonstrations; 1 left out by a corpus in which no search finds the answer"
    (episode,), left_out = used.batch(used.questions, 0, 1)
    text = "".join(episode.policy_texts())
    assert "<query>Who is mayor?</query>\n<documents_refine>Its mayor is Odo.<" in text
    assert (METHODS["srr1"].reward(episode, load_config())["reward"], left_out) == (pytest.approx(1.8), 1)


@pytest.mark.parametrize("answer", ["yes", "no"])
def test_a_yes_or_no_is_demonstrated_with_the_start_of_the_best_passage(make, answer):
    passages = [Passage("Tarn", "The Tarn is a river" + " and" * 40 + "."), Passage("Odo", "He has no yes.")]
    questions = [Question("0", "Is the Tarn long?", (answer,))]
    used = make(questions, tiny.FixedRetriever(passages), **{"agent.turn_tokens": 400})
    (episode,), _ = used.batch(used.questions, 0, 1)
    assert "<documents_refine>The Tarn is a river and" in "".join(episode.policy_texts())
    assert METHODS["srr1"].reward(episode, load_config())["reward"] == pytest.approx(1.8)


@pytest.mark.parametrize(
    ("questions", "overrides", "message"),
    [
        ([question(0, fits=False)], {}, "agent.turn_tokens=48"),
        ([question(0)], {"agent.max_tokens": 32}, "agent.max_tokens=32"),
        ([question(0, hops=6)], {}, "agent.max_searches=5"),
        ([Question("0", "Bare", ("Nile",))], {}, "warm_start.data"),
        ([question(0)], {"method": "rag"}, "has no demonstrations"),
    ],
)
def test_no_demonstration_at_all_is_an_error_that_names_the_cause(make, questions, overrides, message):
    with pytest.raises(UserError, match=message):
        make(questions, **overrides).survey()
