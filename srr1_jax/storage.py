"""Files that are whole or absent, in a folder or under `gs://`."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from srr1_jax.errors import UserError

FORMAT = 2  # of checkpoints and run folders; 2 added settings, among them `loss.kl_share`


def is_remote(path: Any) -> bool:
    return "://" in str(path)


def locate(path: Any) -> epath.Path:
    return epath.Path(path if is_remote(path) else os.path.abspath(os.path.expanduser(path)))


def check_format(place: Any, found: int) -> None:
    if found not in range(1, FORMAT + 1):
        raise UserError(
            f"{place} has format {found}, but this version reads up to {FORMAT}: upgrade srr1-jax"
        )


def write_text(path: epath.Path, pieces: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as stream:
        for piece in pieces:
            stream.write(piece.encode(errors="backslashreplace"))  # in JSON, that spells a lone surrogate
    partial.replace(path)


def write_json(path: epath.Path, value: Any) -> None:
    write_text(path, [json.dumps(value, indent=2, ensure_ascii=False), "\n"])


def write_lines(path: epath.Path, records: Iterable[Any]) -> None:
    write_text(path, (json.dumps(record, ensure_ascii=False) + "\n" for record in records))


def check_shared(path: epath.Path, text: str) -> None:
    """`text` is what the first host reads at `path`."""
    if not path.exists() or path.read_text() != text:
        raise UserError(
            f"the hosts do not all see the same {path.parent}; use a shared file system, or gs://"
        )


def read_json(path: epath.Path) -> Any:
    return _parse(path.read_bytes(), str(path))


def read_lines(path: epath.Path) -> Iterator[dict[str, Any]]:
    """The records of a file that `write_lines` wrote; none if it is not there."""
    if path.exists():
        with path.open("rb") as stream:
            for number, line in enumerate(stream, 1):
                yield _parse(line, f"{path}, line {number},")


def _parse(data: Any, place: str) -> Any:
    try:
        return json.loads(data)
    except ValueError as error:
        raise UserError(f"{place} is damaged: {error}") from None
