"""`serve`, as the official client and as a careless one meet it."""

import gc
import http.client
import io
import json
import re
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from urllib.parse import urlsplit

import openai
import pytest
import runs
import tiny
from serving_cases import ask, serving, wait_until

from srr1_jax import api, cli
from srr1_jax.agents import METHODS
from srr1_jax.errors import UserError
from srr1_jax.rollout.engine import Engine
from srr1_jax.serving.server import Server

QUESTIONS = [f"{name} has which {topic}" for name in tiny.NAMES[:11] for topic in tiny.TOPICS][:32]


class Unreliable:
    """Finds the passage that a query names, once `is_open` is set, unless it `is_down`."""

    def __init__(self):
        self.is_open, self.is_down = threading.Event(), False
        self.is_open.set()

    def search(self, queries, top_k):
        self.is_open.wait()
        if self.is_down:
            raise ConnectionError("http://private.example is down")
        return [[passage for passage in tiny.PASSAGES if passage.title in query] for query in queries]


@pytest.fixture(scope="module")
def settings(world, fluent_model):
    return world | {"model.path": fluent_model, "retriever.cache_size": 0}


@pytest.fixture(scope="module")
def retriever():
    return Unreliable()


@pytest.fixture(scope="module")
def policy(settings, retriever):
    with api.load(None, None, settings, retriever=retriever) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(policy):
    with serving(policy) as running:
        yield running


def send(server, body, **headers):
    """The open connection of a request that the official client would not make."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
    connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"} | headers)
    return connection


def body(question="Alm has which river", **fields):
    return json.dumps({"messages": [{"role": "user", "content": question}]} | fields)


def test_the_official_client_gets_the_policys_episode_whole_and_streamed(server, policy):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    for question, episode in zip(QUESTIONS[:4], policy.play(QUESTIONS[:4]), strict=True):
        whole = ask(server, question, seed=0)
        message, text = whole.choices[0].message, "".join(episode.policy_texts())
        assert message.content == policy.method.predict(episode) != ""
        assert message.reasoning_content == re.sub(r"</?think>|<answer>.*", "", text)
        assert whole.passages == [{"title": p.title, "text": p.text} for p in episode.segments[1].passages]
        assert whole.usage.completion_tokens == episode.sampled_tokens

        *chunks, usage = ask(server, question, seed=0, stream=True, stream_options={"include_usage": True})
        deltas = [chunk.choices[0].delta for chunk in chunks]
        assert (
            "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == message.reasoning_content
        )
        assert "".join(delta.content or "" for delta in deltas) == message.content
        assert (chunks[-1].choices[0].finish_reason, chunks[-1].passages) == ("stop", whole.passages)
        assert usage.usage == whole.usage


def test_reasoning_arrives_before_the_search_ends(server, retriever):
    retriever.is_open.clear()
    try:
        stream, text = ask(server, QUESTIONS[0], stream=True, temperature=0), ""
        while "</query>" not in text:
            text += getattr(next(stream).choices[0].delta, "reasoning_content", "")
    finally:
        retriever.is_open.set()
    assert list(stream)[-1].choices[0].finish_reason == "stop"


def test_clients_at_once_get_what_they_get_alone_each_at_its_own_temperature(server, monkeypatch):
    def reply(number):
        options = {"temperature": 0} if number < 32 else {"temperature": 2, "top_p": 1, "seed": number}
        return ask(server, QUESTIONS[number % 32], **options).choices[0].message

    alone, batches, decode = list(map(reply, range(40))), [], Engine._decode
    monkeypatch.setattr(Engine, "_decode", lambda *args: batches.append(len(args[1])) or decode(*args))
    with ThreadPoolExecutor(40) as clients:
        assert list(clients.map(reply, range(39, -1, -1))) == alone[::-1]
    assert max(batches) > 1
    assert alone[32:] != alone[:8]


def test_max_tokens_bounds_the_whole_episode(server):
    needed = ask(server, QUESTIONS[0], temperature=0).usage.completion_tokens
    for most in range(1, needed + 1):
        reply = ask(server, QUESTIONS[0], temperature=0, max_completion_tokens=most)
        assert reply.usage.completion_tokens == most
        assert reply.choices[0].finish_reason == ("stop" if most == needed else "length")


@pytest.mark.parametrize(
    ("content", "headers", "status", "message"),
    [
        ("{", {}, 400, "Invalid JSON"),
        (b"\xff", {}, 400, "Invalid JSON"),
        ("[" * 10_000, {}, 400, "Invalid JSON"),
        ("{}", {}, 400, "messages"),
        (body(" "), {}, 400, "the user's question"),
        (body([{"type": "image_url"}]), {}, 400, "content"),
        (body(temperature=-1), {}, 400, "temperature"),
        (body(n=2), {}, 400, "n: "),
        (body(tools=[{}]), {}, 400, "tools is not supported"),
        (body("river " * 300), {}, 400, "of 256 in all"),
        (body("x" * 10_001), {}, 400, "10,000 characters"),
        ("", {"Content-Length": str(2**30)}, 413, "bytes"),
        ([b" " * 2**19] * 2 + [b" "], {}, 413, "bytes"),
        (body(), {"Content-Type": "text/plain"}, 415, "application/json"),
        (body(), {"Host": "elsewhere.example"}, 403, "localhost"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_its_status_and_reason(server, content, headers, status, message):
    with closing(send(server, content, **headers)) as connection:
        response = connection.getresponse()
        assert (response.status, len(server.batcher)) == (status, 0)
        assert message in json.load(response)["error"]["message"]


def test_an_outage_fails_only_its_requests_and_names_no_address(server, retriever):
    retriever.is_down = True
    try:
        with pytest.raises(openai.APIError, match="not answering"):  # within the stream, which had begun
            list(ask(server, QUESTIONS[0], stream=True))
        for stream in (False, True):
            with pytest.raises(openai.InternalServerError) as refusal:
                ask(server, QUESTIONS[0], stream=stream)
            assert refusal.value.status_code == 503
            assert "private" not in refusal.value.message
    finally:
        retriever.is_down = False
    assert ask(server, QUESTIONS[0]).choices[0].message.content


def test_the_server_outlives_a_failure_of_the_sampler(server, monkeypatch):
    expected = ask(server, QUESTIONS[0], temperature=0).choices
    for broken in ("_decode", "reset"):
        with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
            patch.setattr(Engine, broken, None)
            ask(server, QUESTIONS[0])
    assert ask(server, QUESTIONS[0], temperature=0).choices == expected


def never_ending(env):
    while True:
        env._spent = 0
        yield from env.generate(env.chat(env.question), most=8)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(settings, stream):
    method = replace(METHODS["srr1"], run=never_ending)
    with api.load(None, None, settings, method=method) as policy, serving(policy, waiting=2) as server:
        clients = [send(server, body(stream=stream)) for _ in range(8 + 2)]
        wait_until(lambda: len(server.batcher) == 10)
        with pytest.raises(openai.RateLimitError):
            ask(server, QUESTIONS[0])
        for client in clients:
            client.close()
        wait_until(lambda: not len(server.batcher))
        assert not any(server.batcher._engines[0]._pool._users)
        assert ask(server, QUESTIONS[0], max_tokens=3).usage.completion_tokens == 3


def test_only_loopback_goes_without_a_key_and_a_key_is_checked(policy, monkeypatch):
    monkeypatch.delenv("SRR1_API_KEY", raising=False)
    monkeypatch.setattr("socket.create_server", None)
    for host in ("0.0.0.0", "::", "", "example.test"):
        with pytest.raises(UserError, match="SRR1_API_KEY"):
            Server(host, 0)
    monkeypatch.undo()
    monkeypatch.setenv("SRR1_API_KEY", "sesame")
    with serving(policy) as server:
        assert ask(server, QUESTIONS[0]).choices
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="other").models.list()
        with closing(send(server, body())) as connection:
            assert connection.getresponse().status == 401
        with pytest.raises(UserError, match="cannot listen"):
            Server("127.0.0.1", urlsplit(server.url).port)


@pytest.mark.large
def test_two_thousand_requests_leave_memory_flat(server):
    def held_after(numbers):
        def reply(number):
            return list(ask(server, f"{QUESTIONS[number % 32]} {number}", stream=bool(number % 2)))

        with ThreadPoolExecutor(8) as clients:
            assert all(clients.map(reply, numbers))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = held_after(range(200))
        assert held_after(range(200, 2200)) - before < 500_000  # a kept episode would take ten times that
    finally:
        tracemalloc.stop()


@pytest.mark.large
def test_an_export_brings_its_loop_to_ask_and_serve(world, fluent_model, capsys, monkeypatch):
    corpus = f"--config.retriever.corpus={world['retriever.corpus']}"
    with api.load(fluent_model, None, {"retriever.corpus": world["retriever.corpus"]}) as policy:
        assert (policy.prompt, policy.config.agent.turn_tokens, policy.config.retriever.top_k) == (
            "Search.",
            48,
            1,
        )
        expected = [policy.answer(question) for question in QUESTIONS[:2]]
    assert cli.main(["ask", "--checkpoint", fluent_model, "Who?"]) == 1
    assert "set retriever.corpus" in capsys.readouterr().err

    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTIONS[0]}\n\n{QUESTIONS[1]}\n"))
    assert cli.main(["ask", "--checkpoint", fluent_model, corpus]) == 0
    assert re.findall("Answer: (.*)", capsys.readouterr().out) == expected

    process = runs.start(["serve", "--checkpoint", fluent_model, corpus, "--port=0"])
    try:
        url = next(line.split()[-1] for line in process.stdout if line.startswith("Serving"))
        with openai.OpenAI(base_url=url, api_key="none") as process.client:
            assert ask(process, QUESTIONS[0], seed=0).choices[0].message.content == expected[0]
    finally:
        process.send_signal(signal.SIGINT)
        assert runs.finish(process) == [(0, "")]
