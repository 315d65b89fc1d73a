"""Slow and failing tools and rewards, as a run meets them."""

import asyncio
import threading
import time
from concurrent.futures import wait
from dataclasses import replace
from pathlib import Path

import pytest
import runs

from srr1_jax import api
from srr1_jax.agents import group_reward, srr1
from srr1_jax.errors import UserError
from srr1_jax.system.calls import CallPool


def with_tool(tool):
    def run(env):
        assert (yield from env.call(tool, env.question)) == env.question.upper()
        yield from srr1.run(env)

    return replace(srr1.METHOD, run=run)


def lines_of(settings):
    return runs.lines(Path(settings["workdir"], "metrics.jsonl"))


@pytest.mark.parametrize("kind", ["plain", pytest.param("async", marks=pytest.mark.large)])
def test_64_episodes_wait_for_slow_calls_together_and_train_as_without_them(fluent, tmp_path, kind):
    def train(name, seconds):
        def slow(function):
            async def awaited(*arguments):
                await asyncio.sleep(seconds)
                return function(*arguments)

            return awaited if kind == "async" else lambda *given: time.sleep(seconds) or function(*given)

        settings = fluent | {"workdir": tmp_path / name, "train.batch": 16, "train.steps": 1}
        api.train(None, settings, method=with_tool(slow(str.upper)), reward=slow(srr1.reward))
        return lines_of(settings)[0]

    train("quick", 0)
    line = train("slow", 1)
    runs.assert_same_run(tmp_path / "slow", tmp_path / "quick")
    assert min(line["tool_seconds"], line["reward_seconds"]) >= 63.9
    assert 0 < line["tool_wait_seconds"] + line["reward_wait_seconds"] < 5


def test_no_more_calls_run_at_once_than_allowed_and_waiting_is_not_timed():
    running, counts, three = [], [], threading.Barrier(3)

    def work():
        running.append(1)
        three.wait(60)
        counts.append(len(running))
        time.sleep(0.3)
        running.pop()

    pool = CallPool("tools", 3, 2.0)
    assert [future.result() for future in wait([pool.submit("", work) for _ in range(24)]).done] == [
        None
    ] * 24
    assert max(counts) == 3


def test_one_reward_at_a_time_runs_on_the_callers_thread(fluent):
    threads = set()
    settings = fluent | {"train.steps": 1, "reward.concurrency": 1}
    api.train(None, settings, reward=lambda *_: threads.add(threading.current_thread()) or 1)
    assert threads == {threading.current_thread()}


def test_a_built_in_reward_is_not_handed_to_another_thread(fluent, monkeypatch):
    labels, submit = set(), CallPool.submit
    monkeypatch.setattr(CallPool, "submit", lambda *args: labels.add(args[1]) or submit(*args))
    api.train(None, fluent | {"train.steps": 1})
    assert labels == {"the search"}
    assert runs.lines(Path(fluent["workdir"], "metrics.jsonl"))[0]["reward_seconds"] > 0


async def give_up():
    raise asyncio.CancelledError


async def hang():
    await asyncio.sleep(60)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: 1 / 0, r"ZeroDivisionError: division by zero \(.*test_concurrency.py, line \d+\)"),
        (lambda: next(iter(())), "StopIteration"),
        (lambda: exit(3), "SystemExit"),
        (lambda: time.sleep(60), r"no result in 1 s \(tools.timeout\)"),
        (give_up, "CancelledError"),
        (hang, r"no result in 1 s \(tools.timeout\)"),
    ],
)
def test_a_failed_call_says_why(function, message):
    with pytest.raises(UserError, match=f"^the tool failed: .*{message}"):
        CallPool("tools", 1, 1).submit("the tool", function).result(30)


@pytest.mark.parametrize("part", ["tool", "reward"])
def test_a_failure_stops_the_run_at_its_last_step_and_it_resumes_unharmed(fluent, tmp_path, part):
    calls, is_down = [], [True]

    def flaky(function, name):
        def call(*arguments):
            calls.append(name)
            if name == part and is_down and calls.count(name) > 20:  # in the second step
                raise ConnectionError("gone")
            return function(*arguments)

        return call

    objects = {"method": with_tool(flaky(str.upper, "tool")), "reward": flaky(srr1.reward, "reward")}
    with pytest.raises(UserError, match=f"{part}.* failed: ConnectionError: gone"):
        api.train(None, fluent, **objects)
    assert (runs.saved_step(fluent["workdir"]), len(runs.episodes(fluent["workdir"]))) == (1, 16)
    is_down.clear()
    api.train(None, fluent, **objects)
    with pytest.raises(UserError, match=r"another reward\.function"):  # only a failure admits other code
        api.train(None, fluent, **objects | {"reward": lambda *_: 0})
    api.train(None, fluent | {"workdir": tmp_path / "unbroken"}, **objects)
    runs.assert_same_run(fluent["workdir"], tmp_path / "unbroken")


def test_a_group_reward_sees_each_group_once_and_in_order(fluent):
    seen = []

    @group_reward
    async def by_place(episodes, config):
        seen.append({episode.question.id for episode in episodes})
        return [{"reward": place, "tokens": each.sampled_tokens} for place, each in enumerate(episodes)]

    results = api.train(None, fluent | {"train.steps": 1, "data.eval": fluent["data.train"]}, reward=by_place)
    assert "not the group reward" in results["notes"][-1]
    saved = runs.episodes(fluent["workdir"])
    assert sorted(map(list, seen)) == sorted([line["id"]] for line in saved[::4])
    assert all((e["reward"], e["parts"]["tokens"]) == (e["sample"], e["sampled_tokens"]) for e in saved)
    with pytest.raises(UserError, match="a result for each of its 4 episodes"):
        api.train(None, fluent | {"workdir": fluent["workdir"] + "2"}, reward=group_reward(lambda *_: [1]))
