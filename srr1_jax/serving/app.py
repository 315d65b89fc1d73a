"""The routes `/v1/chat/completions` and `/v1/models`, and the status that each failure gets."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException as Refusal
from starlette.requests import ClientDisconnect

from srr1_jax.episode import Question, Record
from srr1_jax.errors import one_line
from srr1_jax.policy import Policy
from srr1_jax.retrieval import RetrievalError
from srr1_jax.serving.access import check_access
from srr1_jax.serving.batcher import Batcher, Full, Ticket
from srr1_jax.serving.replies import Completion
from srr1_jax.serving.requests import ChatRequest
from srr1_jax.system.calls import CallFailed
from srr1_jax.system.progress import say

BODY_BYTES = 1 << 20
RETRY = {"Retry-After": "1"}


def make_app(policy: Policy, batcher: Batcher, name: str, key: str) -> FastAPI:
    """`name` is the model's in replies. Whatever model a request names, this one answers."""

    async def admit(request: Request) -> None:
        check_access(request, key)

    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)])
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "srr1-jax"}

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [model]})

    @app.get("/v1/models/{named:path}")
    async def one_model(named: str) -> Response:
        if named != name:
            raise HTTPException(404, f"the only model is {name}")
        return _json(model)

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return _json(_error(refusal), refusal.status_code, dict(refusal.headers or {}))

    app.post("/v1/chat/completions")(Chat(policy, batcher, name).complete)
    return app


class Chat:
    def __init__(self, policy: Policy, batcher: Batcher, name: str) -> None:
        self._policy, self._batcher, self._name = policy, batcher, name
        self._tokenizer = policy.components.runtime.tokenizer
        self._numbers = itertools.count()
        self._watchers: set[asyncio.Task[None]] = set()
        self._is_search_down = False

    async def complete(self, request: Request) -> Response:
        chat, changed = await _read(request), asyncio.Event()
        ticket = self._ticket(chat)
        ticket.notify = partial(_set_from_thread, asyncio.get_running_loop(), changed)
        try:
            self._batcher.submit(ticket)
        except Full:
            raise HTTPException(429, "the queue is full; try again shortly", RETRY) from None
        self._watchers.add(watcher := asyncio.create_task(self._abandon_on_leaving(request, ticket)))
        watcher.add_done_callback(self._watchers.discard)

        # A stream's status cannot be taken back, so in an outage it waits for its first search.
        while not ticket.is_done and (
            not chat.stream or (self._is_search_down and not ticket.episode.searches)
        ):
            await changed.wait()
            changed.clear()
        if refusal := self._outcome(ticket):
            raise refusal
        completion = Completion(ticket, self._name, self._policy.method, self._tokenizer)
        if not chat.stream:
            return _json(completion.whole())
        with_usage = bool(chat.stream_options and chat.stream_options.include_usage)
        events = self._stream(ticket, completion, changed, with_usage)
        return StreamingResponse(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )

    def _ticket(self, chat: ChatRequest) -> Ticket:
        policy, defaults = self._policy, self._policy.config.eval
        sample = (next(self._numbers) if chat.seed is None else chat.seed) % 2**31
        question, limit = Question(chat.question, chat.question), policy.config.agent.max_tokens
        if (
            length := len(self._tokenizer.chat(policy.prompt, self._tokenizer.quote(question.text)))
        ) >= limit:
            raise HTTPException(
                400, f"the prompt and the question take {length:,} tokens, of {limit:,} in all"
            )
        job = policy.components.rollouts.job(policy.components.agent, question, sample=sample)
        temperature = defaults.temperature if chat.temperature is None else chat.temperature
        top_p = defaults.top_p if chat.top_p is None else chat.top_p
        # Nearly 0, either leaves only the likeliest token, and float32 could not hold it.
        job.sampling = (0, 1) if min(temperature, top_p) < 1e-5 else (temperature, top_p)
        return Ticket(**vars(job), most_tokens=chat.max_completion_tokens or chat.max_tokens)

    async def _abandon_on_leaving(self, request: Request, ticket: Ticket) -> None:
        """The server also reports a disconnection once the response is complete."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        if not ticket.is_done:
            self._batcher.abandon(ticket)

    async def _stream(
        self, ticket: Ticket, completion: Completion, changed: asyncio.Event, with_usage: bool
    ) -> AsyncIterator[str]:
        yield _events([completion.first_chunk()])
        while not ticket.is_done:
            if chunks := completion.new_chunks():
                yield _events(chunks)
            await changed.wait()
            changed.clear()
        if refusal := self._outcome(ticket):
            yield _events([_error(refusal)])
        else:
            yield _events(completion.last_chunks(with_usage)) + "data: [DONE]\n\n"

    def _outcome(self, ticket: Ticket) -> HTTPException | None:
        """The refusal for a failed episode. Only the log has the cause, which may name private places."""
        if not ticket.error:
            self._is_search_down &= not ticket.episode.searches
            return None
        say(f"A request failed: {type(ticket.error).__name__}: {one_line(ticket.error)}")
        if isinstance(ticket.error, RetrievalError | CallFailed):
            self._is_search_down = True
            return HTTPException(503, "the search or a tool is not answering", RETRY)
        return HTTPException(500, "the episode failed; the server's log has the cause")


def _set_from_thread(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with suppress(RuntimeError):  # the server has stopped
        loop.call_soon_threadsafe(event.set)


async def _read(request: Request) -> ChatRequest:
    # A web page may send any other type to this machine without asking it first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "send the header Content-Type: application/json")
    too_large, body = HTTPException(413, f"a request may have at most {BODY_BYTES:,} bytes"), bytearray()
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > BODY_BYTES:
                raise too_large
        return ChatRequest.model_validate_json(body)
    except ClientDisconnect:
        raise HTTPException(400, "the request is incomplete") from None
    except ValidationError as error:
        first = error.errors()[0]
        place, message = ".".join(map(str, first["loc"][:3])), first["msg"].removeprefix("Value error, ")
        raise HTTPException(400, f"{place}: {message}" if place else message) from None


def _error(refusal: Refusal) -> Record:
    kind = "server_error" if refusal.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": refusal.detail, "type": kind, "param": None, "code": refusal.status_code}}


def _json(body: Record, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """As ASCII, which can spell even half of a surrogate pair in a passage."""
    return Response(json.dumps(body), status, headers, "application/json")


def _events(chunks: list[Record]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
