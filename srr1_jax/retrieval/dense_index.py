"""The files of a dense index: its passages by number, and their vectors in the same order."""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from srr1_jax.episode import Passage
from srr1_jax.errors import UserError, one_line
from srr1_jax.retrieval.encoders import Encoder
from srr1_jax.retrieval.locking import building
from srr1_jax.retrieval.protocol import RetrievalError
from srr1_jax.system.progress import Progress, say

BATCH_PASSAGES = 512  # the most work that a kill loses


class PassageTable:
    """Passages in an SQLite file, numbered from 0. A missing file is first written from `read()`."""

    def __init__(self, file: Path, read: Callable[[], Iterable[Passage]]) -> None:
        _build_once(file, lambda unfinished: _write_passages(unfinished, read()))
        self._file = file
        with _reading(file):
            self._rows = sqlite3.connect(
                f"{file.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False
            )
            self.count: int = self._rows.execute("SELECT max(number) + 1 FROM passages").fetchone()[0]

    def at(self, numbers: Iterable[int]) -> list[Passage]:
        query = "SELECT title, text FROM passages WHERE number = ?"
        with _reading(self._file):
            return [Passage(*self._rows.execute(query, (int(number),)).fetchone()) for number in numbers]

    def close(self) -> None:
        self._rows.close()


def open_vectors(file: Path, passages: PassageTable, encoder: Encoder) -> np.ndarray:
    """The passages' vectors, mapped from `file`, after computing those that it lacks."""
    _build_once(file, lambda unfinished: _write_vectors(unfinished, passages, encoder))
    with _reading(file):
        return np.memmap(file, np.float32, "r", shape=(passages.count, encoder.size))


def _build_once(file: Path, write: Callable[[Path], None]) -> None:
    """One process builds and the others wait. The file gets its name only when it is whole."""
    if file.exists():
        return
    try:
        with building(file):
            if not file.exists():
                write(unfinished := file.with_suffix(".unfinished"))
                unfinished.replace(file)
    except (OSError, sqlite3.Error) as error:
        remedy = "make room there, or set SRR1_CACHE to a folder that you can write to"
        raise UserError(f"cannot build the index in {file.parent} ({one_line(error)}): {remedy}") from error


def _write_passages(file: Path, passages: Iterable[Passage]) -> None:
    def rows() -> Iterator[tuple[int, str, str]]:
        for number, passage in enumerate(passages):
            if number % 1000 == 0:
                progress.update(number)
            yield number, passage.title, passage.text

    file.unlink(missing_ok=True)
    with closing(sqlite3.connect(file)) as table, Progress("reading passages") as progress:
        table.execute("PRAGMA journal_mode = OFF")
        table.execute("CREATE TABLE passages (number INTEGER PRIMARY KEY, title TEXT, text TEXT)")
        table.executemany("INSERT INTO passages VALUES (?, ?, ?)", rows())
        table.commit()


def _write_vectors(file: Path, passages: PassageTable, encoder: Encoder) -> None:
    """Whole batches are kept, so a build that resumes gives the same vectors as one that never stopped."""
    width = 4 * encoder.size
    with file.open("ab") as stream:
        if done := stream.tell() // width // BATCH_PASSAGES * BATCH_PASSAGES:
            say(f"resuming the index after {done:,} passages")
        stream.truncate(done * width)
        with Progress("encoding passages", passages.count, done) as progress:
            for start in range(done, passages.count, BATCH_PASSAGES):
                numbers = range(start, min(start + BATCH_PASSAGES, passages.count))
                stream.write(encoder.passages(passages.at(numbers)).tobytes())
                stream.flush()
                os.fsync(stream.fileno())
                progress.update(numbers.stop)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, sqlite3.Error) as error:
        raise RetrievalError(
            f"cannot read {file} ({one_line(error)}): delete it to have it rebuilt"
        ) from None
