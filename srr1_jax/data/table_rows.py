"""CSV and TSV as people save them. Every cell stays text."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from srr1_jax.data.files import text_lines
from srr1_jax.data.limits import ROW_CHARACTERS
from srr1_jax.data.rows import ANSWER_FIELDS, QUESTION_FIELDS, TEXT_FIELDS, Row, field_name
from srr1_jax.errors import UserError, one_line
from srr1_jax.progress import say

DELIMITERS = ",\t;|"
HEADER_WITHIN_LINES = 50

_KNOWN_NAMES = frozenset((*QUESTION_FIELDS, *ANSWER_FIELDS, *TEXT_FIELDS, "id", "_id", "title"))


class Header(NamedTuple):
    delimiter: str
    names: list[str]

    def is_mostly_known(self) -> bool:
        return len(_KNOWN_NAMES.intersection(self.names)) > max(1, len(set(self.names) - {""}) / 2)


def table_rows(path: Path) -> Iterator[Row]:
    csv.field_size_limit(ROW_CHARACTERS)
    header_line, (delimiter, header) = _find_header(path)
    lines = islice(text_lines(path), header_line, None)
    named = [name for name in header if name]
    if repeated := [name for name, count in Counter(named).items() if count > 1]:
        raise UserError(f"{path}, line {header_line}: two columns are named {repeated[0]}")
    # Unnamed columns on the left are a margin or an index. On the right, they are what a stray
    # delimiter leaves, and reading on would cut a cell short.
    width = header.index(named[-1]) + 1
    for line, cells in _records(path, lines, delimiter, header_line, len(header)):
        if not any(cell.strip() for cell in cells):
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells under a header of {width}; "
                f"put a cell that holds {delimiter!r} in double quotes"
            )
        if len(cells[0]) < 100 and field_name(cells[0]) in header and sorted(_names(cells)) == sorted(header):
            if _names(cells) != header:
                raise UserError(f"{path}, line {line}: a second header, with the columns in another order")
            say(f"{path}, line {line}: skipped a repeat of the header")
            continue
        # Optional columns may be left off the end. A row short of any other has probably shifted or broken.
        if lacking := [name for name in header[len(cells) :] if name in _KNOWN_NAMES]:
            raise UserError(
                f"{path}, line {line}: the row ends before its {lacking[0]} cell; "
                "add what it lacks, or put a cell that holds a line break in double quotes"
            )
        cells += [""] * (width - len(cells))
        yield Row(str(path), "line", line, {n: cell for n, cell in zip(header, cells, strict=False) if n})


def _names(cells: list[str]) -> list[str]:
    return [field_name(cell.lstrip("\ufeff")) for cell in cells]


def _as_header(line: str) -> Header | None:
    """If the line names known columns, the delimiter with which it does."""
    for delimiter in DELIMITERS:
        names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        has_answers = not {*ANSWER_FIELDS, "reward_model"}.isdisjoint(names)
        if set(TEXT_FIELDS).intersection(names) or (set(QUESTION_FIELDS).intersection(names) and has_answers):
            # One column shows no delimiter, and a comma in its cells is then text.
            return Header(delimiter if len(names) > 1 else "\t", names)
    return None


def _find_header(path: Path) -> tuple[int, Header]:
    """The first line that names known columns, and its number."""
    numbered = enumerate(islice(text_lines(path), HEADER_WITHIN_LINES), 1)
    filled = ((number, _as_header(line)) for number, line in numbered if line.strip(DELIMITERS + " \n"))
    for skipped, ((number, header), (_, below)) in enumerate(pairwise(chain(filled, [(0, None)]))):
        # A title such as `Questions, answers` looks like a header, but stands above the real one.
        if header and not (below and below.is_mostly_known()):
            if skipped:
                say(f"{path}: the header is on line {number}; skipped the text above it")
            return number, header
    raise UserError(
        f"{path}: none of the first {HEADER_WITHIN_LINES} lines is a header with "
        "both a question and an answer column or, for a corpus, a text column"
    )


def _records(
    path: Path, lines: Iterator[str], delimiter: str, lines_before: int, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Each record's cells, after the line on which it starts."""
    latest = ""
    reader = csv.reader(
        (latest := line for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    while True:
        start = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # In `"Heroes" is whose song?`, typed or written without quoting, the quotes are text.
            cells = latest.removesuffix("\n").split(delimiter)
            if reader.line_num > start or len(cells) != width or any(c.count('"') % 2 for c in cells):
                cause = one_line(error)
                raise UserError(
                    f"{path}, line {lines_before + start}: a quoted cell is not closed properly ({cause})"
                ) from None
        yield lines_before + start, cells
