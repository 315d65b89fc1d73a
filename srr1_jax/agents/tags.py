"""Reading an episode as a sequence of tagged elements."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from srr1_jax.episode import Episode


class Element(NamedTuple):
    """A pair of tags and the text between them, such as `<query>where</query>`."""

    tag: str  # its name, or the source of a segment that the host inserted
    text: str


class Malformed(ValueError):
    """An episode breaks its method's format. The message says how."""


def parse_elements(episode: Episode, tags: Sequence[str]) -> list[Element]:
    """The episode's elements. The policy must not write outside `tags`, nest one or leave one open."""
    pattern = re.compile(f"(</?(?:{'|'.join(tags)})>)")
    elements = []
    for source, segments in itertools.groupby(episode.segments, lambda segment: segment.source):
        if source != "policy":
            elements += [Element(source, "") for _ in segments]
            continue
        parts = pattern.split("".join(segment.text for segment in segments))
        for outside, opening, text, closing in itertools.batched(
            [*parts, *[""] * (-len(parts) % 4)], 4, strict=True
        ):
            if outside.strip():
                raise Malformed(f"“{' '.join(outside.split()):.40}” stands outside the tags")
            if opening.startswith("</"):
                raise Malformed(f"{opening} closes nothing")
            if opening and closing != f"</{opening[1:]}":
                raise Malformed(
                    f"{opening} is " + (f"still open at {closing}" if closing else "never closed")
                )
            elements += [Element(opening[1:-1], text)] * bool(opening)
    return elements


def last_tagged(text: str, tag: str) -> str:
    """What the last `<tag>…</tag>` of `text` holds; nothing if there is none."""
    _, opening, content = text.rpartition(f"</{tag}>")[0].rpartition(f"<{tag}>")
    return content.strip() if opening else ""
