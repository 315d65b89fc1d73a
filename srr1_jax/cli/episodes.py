"""Episodes and passages as text for a terminal, and the questions that are typed there."""

import re
import sys
from collections.abc import Iterator, Sequence

from srr1_jax.agents.documents import numbered
from srr1_jax.episode import Passage, Record, Segment

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # these could drive a terminal


def plain(text: str) -> str:
    return CONTROL.sub("\ufffd", text)


def segment_text(segment: Segment) -> str:
    if segment.source != "retriever":
        return plain(segment.text.strip())
    return plain(
        "\n".join(f"    {line}" for line in numbered(segment.passages).splitlines() or ["(no passages)"])
    )


def episode_text(record: Record) -> str:
    segments = [segment_text(Segment.from_record(segment)) for segment in record["segments"]]
    answer, gold = record["prediction"] or "(none)", record["answers"][0]
    verdict = f"Answer: {answer}   Gold: {gold}   Reward: {record['reward']:.2f}"
    return plain("\n".join([f"Question: {record['question']}", *segments, verdict]))


def hits_text(passages: Sequence[Passage]) -> str:
    hits = (f"[{rank}] {each.title}\n{' '.join(each.text.split())}" for rank, each in enumerate(passages, 1))
    return plain("\n\n".join(hits) or "No passage matches.")


def typed_questions() -> Iterator[str]:
    """The lines of standard input that are not blank, up to its end or a Ctrl-C at the prompt."""
    while True:
        try:
            line = input("\nQuestion (Ctrl-D ends): " if sys.stdin.isatty() else "")
        except EOFError, KeyboardInterrupt:
            return
        if line.strip():
            yield line.strip()
