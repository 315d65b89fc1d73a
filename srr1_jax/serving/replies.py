"""An episode as a chat completion, whole or in chunks."""

import re
import time
import uuid
from dataclasses import asdict

from srr1_jax.agents import Method
from srr1_jax.episode import Record
from srr1_jax.model.tokenizer import Tokenizer
from srr1_jax.serving.batcher import Ticket

UNFINISHED = re.compile("(</?[a-z_]*|\ufffd+)\\Z")  # a tag or a character that the next token may complete


def reasoning(text: str) -> str:
    r"""What the policy wrote before its answer. The tags of queries and refinements stay.

    >>> reasoning("<think>I need to search.</think>\n<query>Oslo</query><answer>Nor")
    'I need to search.\n<query>Oslo</query>'
    """
    return re.sub("</?think>", "", text.partition("<answer>")[0]).lstrip()


class Completion:
    """The reply to one request."""

    def __init__(self, ticket: Ticket, model: str, method: Method, tokenizer: Tokenizer) -> None:
        self._ticket, self._episode, self._method, self._tokenizer = ticket, ticket.episode, method, tokenizer
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._sent = 0  # characters of the reasoning

    def whole(self) -> Record:
        message = {"role": "assistant", "content": self._answer(), "reasoning_content": self._reasoning()}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish_reason()}
        rest = {"choices": [choice], "usage": self._usage(), "passages": self._passages()}
        return self._head | {"object": "chat.completion"} | rest

    def first_chunk(self) -> Record:
        return self._chunk({"role": "assistant", "content": ""})

    def new_chunks(self) -> list[Record]:
        """The reasoning that has not been sent yet, if there is any."""
        text = self._reasoning()[self._sent :]
        self._sent += len(text)
        return [self._chunk({"reasoning_content": text})] if text else []

    def last_chunks(self, with_usage: bool) -> list[Record]:
        end = self._chunk({}, self._finish_reason()) | {"passages": self._passages()}
        usage = [self._chunk({}) | {"choices": [], "usage": self._usage()}] * with_usage
        return [*self.new_chunks(), self._chunk({"content": self._answer()}), end, *usage]

    def _chunk(self, delta: Record, finish_reason: str | None = None) -> Record:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _reasoning(self) -> str:
        """It only ever grows at its end, while a replica's thread adds to the episode."""
        is_done, (preceding, ids), segments = (
            self._ticket.is_done,
            self._ticket.turn,
            self._episode.segments[:],
        )
        text = "".join(segment.text for segment in segments if segment.source == "policy")
        if preceding == len(segments):
            text += self._tokenizer.to_bytes(ids).decode(errors="replace")
        return reasoning(text if is_done else UNFINISHED.sub("", text))

    def _answer(self) -> str:
        return self._method.predict(self._episode)

    def _finish_reason(self) -> str:
        return "length" if self._episode.truncated else "stop"

    def _passages(self) -> list[Record]:
        shown = (passage for segment in self._episode.segments for passage in segment.passages)
        return [asdict(passage) for passage in dict.fromkeys(shown)]

    def _usage(self) -> Record:
        read, written = self._episode.input_tokens, self._episode.sampled_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
