"""Converts a conversation to a list of plain dicts, from any supported container and format."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from typing import Any

import numpy as np

from jaxmind.validation import brief

Conversation = Sequence[Any]  # Messages, as mappings, dataclasses or pydantic models.
Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
# `human` and `gpt` are ShareGPT's names. `developer` is OpenAI's newer name for `system`.
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "developer": "system"}
# The type of a content part, or a key of a part or a message, as OpenAI, vLLM, LMDeploy, Ollama and
# transformers name them.
_MEDIA = re.compile(r"(?:input_)?(image|audio|video)(?:s|_url|_data|_embeds|_pil)?")


def read_messages(conversation: object) -> list[Message]:
    """Copies of the messages without their null fields. Each has a role and string content."""
    if isinstance(conversation, np.ndarray):
        conversation = conversation.tolist()
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise ValueError(f"{brief(conversation)} is not a conversation: use a list of messages")
    try:
        return [_read_message(plain_data(message)) for message in conversation]
    except RecursionError:
        raise ValueError("a message is nested too deeply: flatten it") from None


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) or is_dataclass(value) or hasattr(value, "model_dump")


def is_conversation(value: object) -> bool:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return len(value) > 0 and is_message(value[0])
    return False


def standard_role(role: str, is_known: Callable[[str], bool] = lambda _: False) -> str:
    """Normalise a role's letter case, and resolve an alias unless the template knows it. An unknown
    role is returned unchanged, for the template to handle."""
    folded = role.strip().casefold()
    if folded in _ROLE_ALIASES:
        return folded if is_known(folded) else _ROLE_ALIASES[folded]
    return folded if folded in ROLES else role


def called_functions(message: Message) -> list[dict[str, Any]]:
    """The part of each tool call that has its name and arguments."""
    return [call.get("function", call) for call in message.get("tool_calls", ())]


def plain_data(value: Any) -> Any:
    """A deep copy in which the types of NumPy, pandas and client libraries are dicts and lists."""
    if isinstance(value, ParsedArguments):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    elif is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        return {key: plain_data(item) for key, item in value.items()}
    return [plain_data(item) for item in value] if isinstance(value, list | tuple) else value


def _read_message(given: Any) -> Message:
    message = _without_nulls(given) if isinstance(given, dict) else {}
    if "role" not in message and message.keys() >= {"from", "value"}:  # ShareGPT's keys.
        message["role"], message["content"] = message.pop("from"), message.pop("value")
    if not isinstance(message.get("role"), str):
        raise ValueError(f"{brief(given)} is not a message: use {{'role': ..., 'content': ...}}")
    _refuse_media(message)
    if "reasoning" in message:  # The name that outputs have, and that most templates do not read.
        message.setdefault("reasoning_content", message["reasoning"])
    if "reasoning_content" in message:  # A thought that never ended has no answer.
        message.setdefault("content", "")
    if "function_call" in message:  # OpenAI's earlier form.
        message.setdefault(
            "tool_calls", [{"type": "function", "function": message["function_call"]}]
        )
    # Drop an empty `tool_calls`, because templates test only whether the key is present.
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _read_tool_calls(calls)
        message.setdefault("content", "")
    return message | {"content": _read_content(message.get("content"))}


def _refuse_media(message: Message) -> None:
    content = message.get("content")
    for record in (message, *(content if isinstance(content, list) else [content])):
        if not isinstance(record, dict):
            continue
        keys = (key for key, value in record.items() if not _is_blank(value))
        for name in (record.get("type"), *keys):
            if isinstance(name, str) and (media := _MEDIA.fullmatch(name)):
                raise ValueError(
                    f"a message has {media[1]} content ({name!r}), and jaxmind runs only the text "
                    "model: use a string or a list of text parts"
                )


def _is_blank(value: object) -> bool:
    """A table's rows have every column, so a text part may have an `image` that holds nothing."""
    if isinstance(value, float):
        return value != value
    return value is None or (isinstance(value, str | list) and not value)


def _read_content(content: object) -> str:
    """Join a list of text parts into one string: the templates of text models mishandle lists."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise ValueError(
        f"a message's content is {brief(content)}: use a string or a list of text parts"
    )


def _read_tool_calls(given: object) -> list[dict[str, Any]]:
    if not isinstance(given, list) or not all(isinstance(call, dict) for call in given):
        raise ValueError(f"tool_calls={brief(given)} is invalid: use a list of objects")
    calls = [_without_nulls(call) for call in given]
    for call in calls:
        if isinstance(call.get("function"), dict):
            call["function"] = _without_nulls(call["function"])
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError(f"the tool call {brief(call)} has no function with a name")
        function["arguments"] = _read_arguments(function.get("arguments", ""))
    return calls


class ParsedArguments(dict[str, Any]):
    """A tool call's arguments, parsed from JSON. `text` keeps the JSON, for the few templates that
    need it."""

    text: str


def _read_arguments(arguments: object) -> object:
    """Parse arguments that are JSON text, as in OpenAI's API. Most templates would otherwise encode
    that text as JSON a second time."""
    if isinstance(arguments, str):
        text = arguments if arguments.strip() else "{}"
        with suppress(ValueError):
            if isinstance(value := json.loads(text), dict):
                parsed = ParsedArguments(value)
                parsed.text = text
                return parsed
    return arguments


def _without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Drop the values that mean an absent key: null from clients and Arrow, NaN from pandas."""
    return {key: value for key, value in record.items() if value is not None and value == value}
