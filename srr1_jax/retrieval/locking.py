"""The lock under which one process builds an index while the others wait."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from srr1_jax.system.progress import say


@contextmanager
def building(target: Path) -> Iterator[None]:
    """The system frees the lock of a process that is killed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(target.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"waiting for another process to build {target}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
