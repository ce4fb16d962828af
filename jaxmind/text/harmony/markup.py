"""Harmony's tags and headers. A reply that thinks and then answers reads, on one line:

<|start|>assistant<|channel|>analysis<|message|>THOUGHT<|end|>
<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

The prompt ends with the first `assistant`. A call has `to=functions.NAME` in its header, before or
after the channel, and ends with <|call|>.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from jaxmind.text.tokenizer import Tokenizer

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
ENDINGS = END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
TAGS = START, CHANNEL, CONSTRAIN, MESSAGE, *ENDINGS
PARSER = "openai"  # vLLM's `tool_call_parser` for this format.

_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^<]*)")


def is_harmony_template(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


class Header(NamedTuple):
    channel: str
    recipient: str  # Up to the next tag, so a content type such as `json` may follow the name.

    @classmethod
    def read(cls, text: str) -> Self:
        channel, recipient = (
            found[1].strip() if (found := pattern.search(text)) else ""
            for pattern in (_CHANNEL, _RECIPIENT)
        )
        return cls(channel, "" if recipient == "assistant" else recipient)

    @property
    def is_thought(self) -> bool:
        return self.channel == "analysis" and not self.recipient


class OpenMessage(NamedTuple):
    """The message that a reply continues. Plain text counts as the body of one without a header."""

    header_ids: list[int]  # As far as the prompt has them, from <|start|> and without <|message|>.
    header: str
    in_body: bool


@dataclass(frozen=True)
class Harmony:
    tokenizer: Tokenizer

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        """None for another model. A fine-tune may keep the tags, and have a template without."""
        template = tokenizer.template_source
        if template and not is_harmony_template(template):
            return None
        return cls(tokenizer) if all(tag in tokenizer.added_ids for tag in TAGS) else None

    @property
    def stop_ids(self) -> set[int]:
        """Not every generation_config.json lists both, and the model would go on past a call."""
        return {self.id_of(CALL), self.id_of(RETURN)}

    def id_of(self, tag: str) -> int:
        return self.tokenizer.added_ids[tag]

    def open_message(self, prompt: list[int]) -> OpenMessage:
        start, message = self.id_of(START), self.id_of(MESSAGE)
        boundaries = {start, *map(self.id_of, ENDINGS)}
        at = next((i for i in reversed(range(len(prompt))) if prompt[i] in boundaries), None)
        if at is None or prompt[at] != start:
            return OpenMessage([], "", in_body=at != len(prompt) - 1)
        ids = prompt[at:]
        if in_body := message in ids:
            ids = ids[: ids.index(message)]
        return OpenMessage(ids, self.tokenizer.decode_with_special(ids), in_body)
