"""Finding where a context holds documents, from its ids alone, however the agent put it together."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import dropwhile

import numpy as np

from srr1_jax.episode import Episode
from srr1_jax.errors import UserError

SHORTEST = 8  # fewer ids in a row may be the same as a document's by chance

Ids = Sequence[int] | np.ndarray


class DocumentFinder:
    """Finds the documents in each of an episode's contexts, and so knows which have been dropped.

    It reads a context from the left, each time taking the longest piece that the episode has seen. Any part
    of a document is a piece, which finds slices and text that was encoded again. Other pieces, such as
    replies, count only whole. So a refinement that copies a passage is still the policy's.
    """

    def __init__(self) -> None:
        self.dropped: set[int] = set()  # those of which the latest context has no part
        self._entered: set[int] = set()
        self._documents: dict[int, str] = {}  # by the index of their segment
        self._others: set[str] = set()

    def add_document(self, index: int, ids: Ids) -> None:
        self._documents[index] = _as_text(ids)

    def add_other(self, ids: Ids) -> None:
        self._others.add(_as_text(ids))

    def spans(self, context: Ids) -> tuple[tuple[int, int], ...]:
        """Where documents start and end in the episode's next context. This updates `dropped`."""
        text, at = _as_text(context), 0
        spans: list[tuple[int, int]] = []
        pieces = []
        while self._documents and at < len(text):
            other = _longest(self._others, text, at)
            shown = _longest(self._documents.values(), text, at) or self._part_of_a_document(text, at)
            if shown > other:
                start = spans.pop()[0] if spans and spans[-1][1] == at else at
                spans.append((start, at + shown))
                pieces.append(text[at : at + shown])
            at += max(other, shown, 1)
        if not spans:  # later contexts are likely to start with this one
            self._others.add(text)
        held = self._sources(pieces)
        self._entered |= held
        # One that never entered is gone too, unless it is so short that encoding it again could hide it.
        long = {index: ids for index, ids in self._documents.items() if len(ids) >= 2 * SHORTEST}
        absent = {index for index, ids in long.items() if not any(piece in ids for piece in pieces)}
        self.dropped = (self._entered - held) | absent
        return tuple(spans)

    def _sources(self, pieces: Sequence[str]) -> set[int]:
        """The documents that the pieces come from.

        Two searches may find the same. A piece then counts for one of them: first for a new one, then for the
        oldest that was still in the context, and last for one that had been dropped.
        """
        left = sorted(self._documents, key=lambda index: (index in self._entered, index in self.dropped))
        for piece in sorted(pieces, key=len, reverse=True):
            with suppress(StopIteration):  # another piece of a document that is counted already
                left.remove(next(index for index in left if piece in self._documents[index]))
        return self._documents.keys() - left

    def _part_of_a_document(self, text: str, at: int) -> int:
        def is_new(length: int) -> bool:
            return not any(text[at : at + length] in document for document in self._documents.values())

        if at + SHORTEST > len(text) or is_new(SHORTEST):
            return 0
        length = bisect_left(range(len(text) - at + 1), True, key=is_new) - 1
        # A copy can seem to start early, where the ids before it are the document's by chance.
        copied = (skip + _longest(self._others, text, at + skip) for skip in range(SHORTEST))
        return length if length > max(copied) else 0


def check_documents_found(episodes: Sequence[Episode]) -> None:
    """Refuses to go on with `loss.documents=blocked` where it would do the same as `masked`."""

    def replied_to_passages(episode: Episode) -> bool:
        later = dropwhile(lambda segment: not segment.passages, episode.segments)
        return any(segment.source == "policy" for segment in later)

    found = any(turn.documents for episode in episodes for turn in episode.turns)
    if not found and any(map(replied_to_passages, episodes)):
        raise UserError(
            f"loss.documents=blocked finds no documents in the contexts of method {episodes[0].method}: "
            "give the model the ids or text that `show` returns, or start a run with loss.documents=masked"
        )


def _longest(pieces: Iterable[str], text: str, at: int) -> int:
    return max((len(piece) for piece in pieces if text.startswith(piece, at)), default=0)


def _as_text(ids: Ids) -> str:
    """A character for each id, since Python searches strings far faster than lists."""
    return (np.asarray(ids) + 0x10000).astype("<u4").tobytes().decode("utf-32-le")  # past the surrogates
