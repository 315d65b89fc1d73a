"""The body of a chat request, checked. What a policy cannot do is refused, and not ignored."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from srr1_jax.data.limits import QUESTION_CHARACTERS

Count = Annotated[int, Field(ge=1)]
# Each would change the answer or its shape.
UNSUPPORTED = (
    *("tools", "functions", "stop", "logprobs", "top_logprobs", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "audio"),
)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: str
    content: str | list[TextPart] | None = None


class StreamOptions(BaseModel):
    include_usage: bool = False


class ResponseFormat(BaseModel):
    type: Literal["text"]


class ChatRequest(BaseModel, extra="allow"):
    messages: Annotated[list[Message], Field(min_length=1)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Literal[1] | None = None
    response_format: ResponseFormat | None = None

    @property
    def question(self) -> str:
        """The last message. The policy was trained on single questions, under a prompt of its own."""
        content = self.messages[-1].content or ""
        return content if isinstance(content, str) else "\n".join(part.text for part in content)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if asked := [name for name in UNSUPPORTED if (self.model_extra or {}).get(name)]:
            raise ValueError(f"{asked[0]} is not supported")
        if self.messages[-1].role != "user" or not self.question.strip():
            raise ValueError("the last message must be the user's question")
        if len(self.question) > QUESTION_CHARACTERS:
            raise ValueError(f"a question may have at most {QUESTION_CHARACTERS:,} characters")
        return self
