"""A corpus as a stream of passages of even length."""

import hashlib
from collections import Counter
from collections.abc import Iterator

from srr1_jax.data import builtin
from srr1_jax.data.chunking import chunk
from srr1_jax.data.columns import Columns
from srr1_jax.data.files import format_of
from srr1_jax.data.formats import DOCUMENT_SUFFIXES, READERS, read_document
from srr1_jax.data.limits import PASSAGE_CHARACTERS
from srr1_jax.data.paragraphs import carried_paragraphs, passage_in
from srr1_jax.data.rows import PARAGRAPH_FIELDS, QUESTION_FIELDS, TEXT_FIELDS, OtherLayout, Row
from srr1_jax.data.sources import SUFFIXES, folder_titles, source_files
from srr1_jax.episode import Passage
from srr1_jax.errors import UserError
from srr1_jax.system.progress import say

_MARKS_OF_A_QUESTION = frozenset((*QUESTION_FIELDS, *PARAGRAPH_FIELDS, "reward_model"))
_BARE_QUESTIONS = "question(s) without paragraphs"


class NoParagraphs(UserError):
    """The source is a file of bare questions."""


def read_passages(source: str, passage_words: int, columns: str = "") -> Iterator[Passage]:
    """The source's articles, or its questions' paragraphs, cut to about `passage_words` words."""
    left_out: Counter[str] = Counter()
    seen: set[bytes] = set()
    found = False
    for row in _corpus_rows(source, Columns("retriever.columns", columns)):
        for article in _articles(row, seen, left_out):
            for text in chunk(article.text, passage_words):
                if (size := len(article.title) + len(text)) > PASSAGE_CHARACTERS:
                    limit = f"the limit of {PASSAGE_CHARACTERS:,}; text is cut only between words"
                    raise row.error(f"a passage has {size:,} characters, over {limit}")
                found = True
                yield article if text is article.text else Passage(article.title, text)
    if not found:
        if left_out[_BARE_QUESTIONS]:
            raise NoParagraphs(f"{source} has questions but no paragraphs to search: set retriever.corpus")
        raise UserError(f"{source} holds no passages")
    for kind, count in left_out.items():
        say(f"{source}: left out {count:,} {kind}")


def read_rows(source: str, columns: str = "") -> Iterator[Passage]:
    """A passage for every row, uncut and even if it is empty, as someone else's index numbers them."""
    return map(passage_in, _corpus_rows(source, Columns("retriever.columns", columns)))


def passage_digest(passage: Passage) -> bytes:
    """A short hash of a passage, with which repeats are found in little memory."""
    return hashlib.blake2b(f"{passage.title}\0{passage.text}".encode(), digest_size=12).digest()


def _corpus_rows(source: str, columns: Columns) -> Iterator[Row]:
    if source in builtin.SOURCES:
        yield from (Row(source, "row", *entry) for entry in enumerate(builtin.records(source)[1], 1))
        return
    files, strays = source_files(source, SUFFIXES), []
    documents = {file for file in files if format_of(file.name) in DOCUMENT_SUFFIXES}
    titles = folder_titles(documents)
    for file in files:
        if file in documents:
            title, text, _ = read_document(file.fetch())
            yield Row(file.name, "line", 1, {"title": titles.get(file, title), "text": text})
            continue
        rows, is_used = columns.apply(READERS[format_of(file.name)](file.fetch(), columns)), False
        try:
            for row in rows:
                if not (row.has("text") or row.has("question") or row.fields.keys() & _MARKS_OF_A_QUESTION):
                    raise row.lacks("text", row.roles["text"], columns.remedy)
                is_used = True
                yield row
        except UserError as error:
            # Among shards, a damaged file is no stray.
            if is_used or not (isinstance(error, OtherLayout) or 2 * len(documents) >= len(files)):
                raise
            strays.append(error)
    if len(strays) == len(files):
        raise strays[0]
    if strays:
        say(f"{source}: left out {len(strays):,} file(s) without passages, such as {strays[0]}")


def _articles(row: Row, seen: set[bytes], left_out: Counter[str]) -> list[Passage]:
    article = passage_in(row)
    if _MARKS_OF_A_QUESTION.isdisjoint(row.fields) or row.roles["text"] is not TEXT_FIELDS:
        if not article.text:
            left_out[_BARE_QUESTIONS if row.has("question") else "row(s) or file(s) without text"] += 1
        return [article] if article.text else []
    title = article.title  # SQuAD's layout titles the row, and not its context
    carried = [Passage(p.title or title, p.text) for p in (article, *carried_paragraphs(row)) if p.text]
    if not carried:
        left_out[_BARE_QUESTIONS] += 1
    fresh = {key: p for p in carried if (key := passage_digest(p)) not in seen}  # questions share paragraphs
    seen.update(fresh)
    return list(fresh.values())
