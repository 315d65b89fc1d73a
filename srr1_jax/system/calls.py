"""Calling a user's functions, plain or async, side by side."""

import asyncio
import inspect
import os
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from srr1_jax.errors import Interrupted, UserError, one_line

# The standard library, installed packages and this one.
LIBRARIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


Start = Callable[[Callable[[], None]], None]  # gets some thread to run a function


def _on_new_thread(run: Callable[[], None]) -> None:
    """Python waits for an executor's threads as it exits, so a call that hangs would hold the process."""
    threading.Thread(target=run, daemon=True).start()


class CallFailed(UserError):
    """A tool, retriever or reward gave no result. A stand-in would be scored as the policy's miss."""


class CallPool:
    """At most `concurrency` calls run at once, each for at most `timeout` seconds.

    `section` is the part of the config that holds those two.
    """

    def __init__(self, section: str, concurrency: int, timeout: float | None) -> None:
        self.concurrency = concurrency
        self.seconds = 0.0  # that all calls so far took, added up
        self._section, self._timeout, self._places = section, timeout, asyncio.Semaphore(concurrency)
        self._loop = _event_loop()

    def submit(
        self, label: str, function: Callable[..., object], *arguments: object, start: Start = _on_new_thread
    ) -> Future[Any]:
        """Start `function(*arguments)`. A failure becomes a `CallFailed` that begins with `label`."""
        return asyncio.run_coroutine_threadsafe(
            self._call(label, partial(function, *arguments), start), self._loop
        )

    def call_here(self, function: Callable[..., object], *arguments: object) -> Future[Any]:
        """For a function of ours that takes less time than starting a thread. Its future is done."""
        started, future = time.perf_counter(), Future[Any]()
        future.set_result(function(*arguments))
        self.seconds += time.perf_counter() - started
        return future

    async def _call(self, label: str, function: Callable[[], object], start: Start) -> object:
        async with self._places:
            started, limit = time.perf_counter(), asyncio.timeout(self._timeout)
            try:
                async with limit:
                    result = await asyncio.wrap_future(_started(function, start))
                    return await result if inspect.isawaitable(result) else result
            except asyncio.CancelledError as error:
                if (task := asyncio.current_task()) and task.cancelling():  # by us
                    raise
                raise CallFailed(f"{label} failed: {_described(error)}") from error
            except UserError, Interrupted:
                raise
            except (Exception, SystemExit) as error:
                if limit.expired():
                    cause = f"no result in {self._timeout:g} s ({self._section}.timeout)"
                else:
                    cause = _described(error)
                raise CallFailed(f"{label} failed: {cause}") from error
            finally:
                self.seconds += time.perf_counter() - started


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since an async client keeps its connections on the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _started(function: Callable[[], object], start: Start) -> Future[object]:
    future: Future[object] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except StopIteration as error:  # which asyncio cannot pass on
            future.set_exception(RuntimeError("StopIteration").with_traceback(error.__traceback__))
        except (Exception, SystemExit) as error:
            future.set_exception(error)

    start(run)
    return future


def _described(error: BaseException) -> str:
    """The error, and the last line of the user's own code that it passed through."""
    own = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(LIBRARIES)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {one_line(error)}{place}"
