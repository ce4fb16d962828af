"""Fits a conversation in OpenAI's shape to what gpt-oss's chat template can render.

That template takes instructions from the first message only, reads a thought from `thinking`,
writes only the first call of a message, and takes a tool's result to answer the latest call.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from jaxmind.text.messages import Message
from jaxmind.validation import brief

_EFFORTS = ("low", "medium", "high")


def fit_messages(messages: list[Message]) -> list[Message]:
    instructions = [*takewhile(lambda each: each["role"] in ("system", "developer"), messages)]
    text = "\n\n".join(filter(None, (each["content"] for each in instructions)))
    fitted, index = [first | {"content": text} for first in instructions[:1]], len(instructions)
    while index < len(messages):
        message = _with_thinking(messages[index])
        index += 1
        if len(message.get("tool_calls", ())) <= 1:
            fitted.append(message)
            continue
        following = (messages[at] for at in range(index, len(messages)))
        results = [*takewhile(lambda later: later["role"] == "tool", following)]
        index += len(results)
        fitted += _one_call_at_a_time(message, results)
    return fitted


def fit_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if (effort := variables.get("reasoning_effort", "medium")) not in _EFFORTS:
        raise ValueError(
            f"reasoning_effort={brief(effort)} means nothing to this model: use 'low', 'medium' "
            "or 'high'. thinking_token_budget=0 turns its thinking off"
        )
    if isinstance(tools := variables.get("tools"), list):
        return variables | {"tools": [*map(_in_full, tools)]}
    return variables


def _with_thinking(message: Message) -> Message:
    thinking = message.get("thinking") or message.get("reasoning_content")
    if not (thinking and isinstance(thinking, str)):
        return message
    if message["content"] and "tool_calls" in message:
        # The template refuses both beside a call, and writes either one as the analysis.
        return message | {"content": f"{thinking}\n{message['content']}", "thinking": ""}
    return message | {"thinking": thinking}


def _one_call_at_a_time(message: Message, results: list[Message]) -> Iterator[Message]:
    """Each call, followed by its results. A result without a known id goes by its position."""
    calls = message["tool_calls"]
    numbers_by_id: dict[str, list[int]] = defaultdict(list)
    answers: dict[int, list[Message]] = defaultdict(list)
    for number, call in enumerate(calls):
        if "id" in call:
            numbers_by_id[repr(call["id"])].append(number)  # A client's id may be unhashable.
    for position, result in enumerate(results):
        named = numbers_by_id[repr(result.get("tool_call_id"))]
        answers[named[0] if len(named) == 1 else min(position, len(calls) - 1)].append(result)
    for number, call in enumerate(calls):
        rest = {"role": message["role"], "content": ""} if number else message
        yield rest | {"tool_calls": [call]}
        yield from answers[number]


def _in_full(tool: Any) -> Any:
    """The template needs the object around a function, and a description."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        return tool
    described = function | {"description": function.get("description") or ""}
    match function:
        case {"parameters": {"properties": dict(properties)} as parameters}:
            printable = {name: _with_default_as_text(each) for name, each in properties.items()}
            described["parameters"] = {**parameters, "properties": printable}
    return {"type": "function", "function": described}


def _with_default_as_text(schema: Any) -> Any:
    """The template fails on a choice whose default is not a string."""
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(default := schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(default, ensure_ascii=False, default=str)}
