"""Reads `tools` and `tool_choice`, in OpenAI's shape. What a schema says is judged later."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxmind.response_format import MAX_SCHEMA_DEPTH, is_too_deep
from jaxmind.validation import brief, check_count, some

MAX_TOOLS = 1024
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")  # Of SamplingParams.
# vLLM's names.
TOOL_CALL_PARSERS = (
    "hermes",
    "qwen3_xml",
    "llama3_json",
    "mistral",
    "glm45",
    "glm47",
    "deepseek_v3",
    "deepseek_v31",
    "olmo3",
    "gemma4",
    "openai",
)
# Wider than OpenAI's rule, since data sets have names with dots and spaces. Markup is left out.
NAME_CHARACTER = r'[^\x00-\x1f\ud800-\udfff"\\<>\[\]{}]'
FUNCTION_NAME = re.compile(NAME_CHARACTER + "{1,128}")

ToolChoice = str | Mapping[str, Any]


class Function(NamedTuple):
    name: str
    parameters: dict[str, Any]  # The JSON Schema of its arguments.
    strict: bool


def check_tools(name: str, tools: object) -> tuple[dict[str, Any], ...]:
    """Copies of the tools as plain JSON."""
    if tools is None:
        return ()
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise ValueError(f"{name}={brief(tools)} is invalid: use a list")
    check_count(name, tools, MAX_TOOLS)
    copies = tuple(_as_json(describe_tool(tool)) for tool in tools)
    for tool in copies:
        _read_function(tool)
    return copies


def check_tool_choice(name: str, choice: object) -> ToolChoice:
    match choice:
        case "auto" | "none" | "required":
            return str(choice)
        case {"type": "function", "function": {"name": str(function)}}:
            return {"type": "function", "function": {"name": function}}
    raise ValueError(
        f"{name}={brief(choice)} is invalid: use 'auto', 'none', 'required' or "
        "{'type': 'function', 'function': {'name': ...}}"
    )


def callable_functions(tools: Sequence[Any] | None, choice: ToolChoice | None) -> list[Function]:
    """The functions that the model may call. Both arguments must have been checked."""
    functions = [] if choice == "none" else [*map(_read_function, tools or ())]
    if demands_a_call(choice) and not functions:
        raise ValueError(f"tool_choice={brief(choice)} needs tools: give some, or leave it out")
    if not isinstance(choice, Mapping):
        return functions
    wanted = choice["function"]["name"]
    if chosen := [function for function in functions if function.name == wanted]:
        return chosen
    names = some((function.name for function in functions), 8)
    raise ValueError(f"tool_choice names {brief(wanted)}, which is not a tool: there are {names}")


def demands_a_call(choice: ToolChoice | None) -> bool:
    return choice == "required" or isinstance(choice, Mapping)


def describe_tool(tool: object) -> object:
    """A Python function or a pydantic model as a dict. Anything else is returned as it is."""
    if not inspect.isroutine(tool):
        return tool.model_dump(exclude_none=True) if hasattr(tool, "model_dump") else tool
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # transformers has its own classes for these.
        raise ValueError(f"the function {brief(tool)} cannot be a tool: {error}") from None


def _as_json(tool: object) -> Any:
    try:
        text = json.dumps(tool, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"a tool is not JSON: {error}") from None
    if is_too_deep(text):
        raise ValueError(f"a tool is nested too deeply; the limit is {MAX_SCHEMA_DEPTH} levels")
    return json.loads(text)


def _read_function(tool: object) -> Function:
    """Many data sets give the function alone, without the object around it."""
    is_function = isinstance(tool, dict) and tool.get("type", "function") == "function"
    function = tool.get("function", tool) if is_function and isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError(
            f"the tool {brief(tool)} is invalid: "
            "use {'type': 'function', 'function': {'name': ..., 'parameters': ...}}"
        )
    if not FUNCTION_NAME.fullmatch(name):
        raise ValueError(
            f"the tool's name {brief(name)} is invalid: use up to 128 characters, without "
            "double quotes, backslashes, brackets or line breaks"
        )
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(parameters, dict):
        raise ValueError(f"the parameters of {name} are {brief(parameters)}: use a JSON Schema")
    return Function(name, parameters | {"type": "object"}, function.get("strict") is True)
