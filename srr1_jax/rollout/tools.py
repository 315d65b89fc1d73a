"""The searches and tool calls for which one replica's episodes are waiting."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

from srr1_jax.agents import Search, ToolCall
from srr1_jax.episode import Passage
from srr1_jax.system.calls import CallPool

SearchFunction = Callable[[list[str]], list[list[Passage]]]
SEARCHES_AT_ONCE = 4  # batches; queries that come meanwhile join the next
GRACE_SECONDS = 0.005  # a result that comes this soon does not lose a round of decoding


class Failure(NamedTuple):
    """Stands for the result of a search or a call that raised."""

    error: BaseException


class PendingTools[Caller]:
    """Search is a tool like any other, except that one call takes all the queries that have gathered."""

    def __init__(self, search: SearchFunction, tools: CallPool) -> None:
        self.most = tools.concurrency
        self.search_wait = self.tool_wait = 0.0  # seconds in which nothing decoded for want of a result
        self._search, self._tools = search, tools
        self._searches = CallPool("retriever", SEARCHES_AT_ONCE, None)  # back ends keep their own time
        self._queries: list[tuple[Caller, str]] = []
        self._batches: dict[Future[Any], list[Caller]] = {}
        self._calls: dict[Future[Any], Caller] = {}
        self._is_fresh = False

    def submit(self, caller: Caller, request: Search | ToolCall) -> None:
        self._is_fresh = True
        if isinstance(request, Search):
            self._queries.append((caller, request.query))
        else:
            self._calls[self._tools.submit(request.label, request.function)] = caller

    def results(self, *, decoding: bool, has_work: bool) -> Iterator[tuple[Caller, object]]:
        """Each caller whose result has come. Waits a little if the sampler has no other work."""
        if self._queries and len(self._batches) < SEARCHES_AT_ONCE:
            callers, queries = map(list, zip(*self._queries, strict=True))
            self._batches[self._searches.submit("the search", self._search, queries)] = callers
            self._queries = []
        patience = 0.1 if not has_work else GRACE_SECONDS if self._is_fresh else 0
        self._is_fresh, started = False, time.perf_counter()
        done, _ = wait([*self._batches, *self._calls], patience, FIRST_COMPLETED)
        idle = 0 if decoding else time.perf_counter() - started
        if self._batches:
            self.search_wait += idle
        elif self._calls:
            self.tool_wait += idle
        for future in done:
            is_call = future in self._calls
            callers = [self._calls.pop(future)] if is_call else self._batches.pop(future)
            if error := future.exception():
                yield from ((caller, Failure(error)) for caller in callers)
            else:
                yield from zip(callers, [future.result()] if is_call else future.result(), strict=True)

    def close(self) -> None:
        for future in [*self._batches, *self._calls]:
            future.cancel()
