"""The five properties on which the design rests; docs/architecture.md states them."""

import random
import time

import jax
import numpy as np
import pytest
import tiny
import torch

from srr1_jax.episode import Episode, Question, Turn
from srr1_jax.model import tree_attention
from srr1_jax.model.weights import export_weights
from srr1_jax.rollout import sampler
from srr1_jax.training import step
from srr1_jax.training.tree import row_sizes

QUESTIONS = [Question(name, f"{name} has which river" * (1 + n % 3)) for n, name in enumerate(tiny.NAMES)]


def play(stack, questions=QUESTIONS[:3], at=1, method="tiny:EDITOR", prompt="Search.", **sampling):
    groups = [
        [stack.rollouts.job(question, method, prompt, at, n) for n in range(3)] for question in questions
    ]
    return stack.play(groups, **sampling)


def exported(stack, folder):
    folder.mkdir()
    runtime, weights = stack.runtime, stack.learner.weights
    export_weights(
        folder, runtime.files, runtime.architecture, lambda name: np.asarray(weights[name]), "float32"
    )
    return tiny.torch_model(folder)


@pytest.mark.parametrize(
    "changes",
    [{}, {"model.lora_rank": 4}, {"agent.max_tokens": 1024, "train.row_tokens": 1024}],
    ids=["full", "lora", "long"],
)
def test_sampler_trainer_and_transformers_agree_also_after_an_update(untrained, tmp_path, changes):
    stack = tiny.Stack.build(untrained | changes)
    prompt = "Search. " * (200 if "agent.max_tokens" in changes else 1)  # several chunks of keys
    before = None
    for number in range(2):
        episodes = play(stack, prompt=prompt, temperature=0.7, top_p=0.9)
        model, size = exported(stack, tmp_path / str(number)), stack.runtime.tokenizer.size
        expected = tiny.torch_logprobs(model, tiny.turns_of(episodes), size, 0.7).detach().numpy()
        assert all(len(episode.turns) == 4 for episode in episodes)
        np.testing.assert_allclose(tiny.sampler_logprobs(episodes), expected, atol=1e-3)
        np.testing.assert_allclose(stack.logprobs(episodes, 0.7), expected, atol=1e-3)
        assert tiny.sampled_ids(episodes) != before
        before = tiny.sampled_ids(episodes)
        stack.learner.update([stack.learner.batch(episodes, np.linspace(-1, 1, 9), 0.7)], 1e-2)


def test_they_agree_with_an_accelerators_bands_chunks_and_blocks(untrained, monkeypatch):
    monkeypatch.setattr(sampler.Sampler, "on_cpu", False)
    monkeypatch.setattr(tree_attention, "block_sizes", lambda _: (512, 1024))
    stack = tiny.Stack.build(
        untrained | {"agent.max_tokens": 2048, "train.row_tokens": 2048, "rollout.slots": 16}
    )
    episodes = play(stack, QUESTIONS[:4], prompt="Search. " * 400)
    turns = tiny.turns_of(episodes)
    assert len(turns) == 48 and len(turns[0].context) > sampler.CHUNK
    model = tiny.torch_model(untrained["model.path"])
    expected = tiny.torch_logprobs(model, turns, stack.runtime.tokenizer.size).detach().numpy()
    np.testing.assert_allclose(tiny.sampler_logprobs(episodes), expected, atol=1e-3)
    np.testing.assert_allclose(stack.logprobs(episodes), expected, atol=1e-3)


@pytest.fixture(scope="module")
def per_turn(world, random_model):
    """Episodes, their advantages, and PyTorch's gradient with one row for each turn."""
    stack = tiny.Stack.build(world | {"model.path": random_model, "agent.max_tokens": 1024})
    episodes = play(stack, prompt="Search. " * 100)[:6]
    for length in (1, 3, 7, 20):
        turn = Turn(episodes[0].turns[0].context, np.arange(length, dtype=np.int32), np.zeros(length))
        episodes.append(Episode(QUESTIONS[0], "", turns=[turn]))
    advantages, model = np.linspace(-1, 2, len(episodes)), tiny.torch_model(random_model)
    for episode, advantage in zip(episodes, advantages, strict=True):
        logprobs = tiny.torch_logprobs(model, episode.turns, stack.runtime.tokenizer.size)
        (-advantage * torch.exp(logprobs - logprobs.detach()).mean() / len(episodes)).backward()
    return episodes, advantages, tiny.torch_gradient(model)


@pytest.mark.parametrize(
    ("devices", "changes"),
    [
        (1, {"train.row_tokens": 2048}),
        (1, {"train.row_tokens": 512, "train.remat": True}),
        (1, {"train.row_tokens": 32}),  # every turn outgrows it
        (4, {"train.row_tokens": 512, "mesh.fsdp": 2, "mesh.tensor": 2}),
    ],
)
def test_the_trees_gradient_is_that_of_one_row_per_turn(untrained, use_devices, per_turn, devices, changes):
    episodes, advantages, expected = per_turn
    use_devices(devices)
    learner = tiny.Stack.build(untrained | {"agent.max_tokens": 1024} | changes).learner
    gradient = jax.device_get(learner.gradient(learner.batch(episodes, advantages, 1.0))[0])
    for name, theirs in expected.items():
        np.testing.assert_allclose(gradient[name], theirs, atol=1e-5, rtol=1e-3)


def test_sampled_ids_are_scored_as_they_are(untrained):
    stack = tiny.Stack.build(untrained)
    encode = stack.runtime.tokenizer.encode
    texts = ["<documents>x</documents></query>", "</documents_refine>", "</answer>"]
    spelled = [[token for letter in text for token in encode(letter)] for text in texts]
    assert spelled[0] != encode(texts[0])
    episodes = stack.play([[stack.scripted(QUESTIONS[0], spelled)]])
    assert tiny.sampled_ids(episodes) == [spelled]
    assert (
        episodes[0].turns[2].context.tolist()
        == episodes[0].turns[0].context.tolist() + spelled[0] + spelled[1]
    )
    (rows,) = stack.learner.batch(episodes, [1.0], 1.0).micro_batches
    used = rows.entries >= 0
    assert rows.targets[used][np.argsort(rows.entries[used])].tolist() == [i for ids in spelled for i in ids]


class SlowRetriever(tiny.FixedRetriever):
    def search(self, queries, top_k):
        time.sleep(random.random() / 20)
        return super().search(queries, top_k)


def test_noise_does_not_depend_on_slots_timing_or_cache(untrained):
    stack = tiny.Stack.build(untrained)
    expected = tiny.sampled_ids(play(stack, QUESTIONS[:8]))
    assert tiny.sampled_ids(play(stack, QUESTIONS[5:6])) == expected[15:18]
    # The cache holds one episode of the longest kind, so calls are evicted and read back.
    cramped = tiny.Stack.build(
        untrained | {"rollout.slots": 12, "rollout.cache_tokens": 256}, SlowRetriever()
    )
    assert tiny.sampled_ids(play(cramped, QUESTIONS[:8])) == expected


def test_noise_differs_by_seed_step_question_and_sample_and_after_a_rewind(untrained):
    def first_two_turns(seed=0, at=1, name="a", sample=0):
        stack = tiny.Stack.build(untrained | {"seed": seed})
        stack.learner.trained["lm_head.weight"] *= 0  # tokens now show the noise alone
        job = stack.rollouts.job(Question(name, "Why?"), "tiny:EDITOR", "Search.", at, sample)
        return [tuple(ids[:1]) for ids in tiny.sampled_ids(stack.play([[job]]))[0]]

    variants = [{}, {"seed": 1}, {"at": 2}, {"name": "b"}, {"sample": 1}]
    assert len({tuple(first_two_turns(**variant)) for variant in variants}) == len(variants)
    assert len(set(first_two_turns())) == 4


def test_shapes_come_from_a_short_list_and_each_compiles_once(untrained, monkeypatch):
    prefills, decodes = set(), set()
    for name, seen in {"empty_pieces": prefills, "empty_slots": decodes}.items():
        empty = getattr(sampler.Sampler, name)
        monkeypatch.setattr(sampler.Sampler, name, lambda s, n, e=empty, seen=seen: seen.add(n) or e(s, n))
    stack = tiny.Stack.build(untrained | {"rollout.slots": 20})
    programs = (sampler.prefill, sampler.decode, step.accumulate, step.apply)
    for program in programs:
        program.clear_cache()
    shapes = set()
    for at, count in enumerate([1, 7, 2, 12, 5, 1]):
        episodes = play(stack, QUESTIONS[at : at + count], at, temperature=1 - at / 10, top_p=1 - at / 20)
        batch = stack.learner.batch(episodes, np.ones(len(episodes)), 1 - at / 10)
        stack.learner.update([batch], 1e-4 * at)
        shapes |= {rows.tokens.shape[1] for rows in batch.micro_batches}
    assert shapes <= set(row_sizes(256, 256))
    assert prefills <= {1, 4, 16} and decodes <= {1, 4, 8, 16, 20}
    assert [program._cache_size() for program in programs] == [len(prefills), len(decodes), len(shapes), 1]
