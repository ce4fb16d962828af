"""The ways in which families of models write a tool call: how to read one, and how to write one."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxmind.text.harmony import markup as harmony
from jaxmind.text.replies.arguments import load_json, typed_argument
from jaxmind.text.replies.gemma_calls import QUOTE, read_object
from jaxmind.text.replies.python_calls import read_keywords
from jaxmind.text.replies.reader import NotACallError, Reader, Reading
from jaxmind.tools import FUNCTION_NAME, NAME_CHARACTER, Function

Functions = Mapping[str, Function]  # By name.

_NAME_CHARACTERS = re.compile(NAME_CHARACTER + "*")
_UP_TO_A_PARENTHESIS = re.compile(rf"(?:(?!\(){NAME_CHARACTER})*")
_UP_TO_A_BRACKET = re.compile(r"[^<>\n]*")
# DeepSeek's tags. Their bars are the full-width character.
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR = (
    f"<\uff5ctool▁{name}\uff5c>"
    for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallLayout(NamedTuple):
    """The text around a call's name and its arguments, which are JSON."""

    before_name: str
    before_arguments: str
    after_arguments: str
    separator: str | None  # Between calls. None if a turn can have only one.
    before_all: str = ""
    after_all: str = ""
    before_answer: str = ""  # Before an answer that takes the place of calls.

    def write(self, calls: list[tuple[str, str]]) -> str:
        """From the name of each call, and its arguments as text."""
        written = (
            f"{self.before_name}{name}{self.before_arguments}{arguments}{self.after_arguments}"
            for name, arguments in calls
        )
        return self.before_all + (self.separator or "\n").join(written) + self.after_all


@dataclass(frozen=True)
class CallFormat:
    opening: str  # The tag that begins a call anywhere in the answer.
    other_tags: tuple[str, ...]  # Those that a tokenizer may have as tokens.
    read: Callable[[Reader, Functions], Reading[list[Call]]]  # Starts after the opening tag.
    layout: CallLayout  # For a call that a grammar forces.
    may_be_bare: bool = False  # Whether an answer can be a call without the opening tag.

    @property
    def tags(self) -> tuple[str, ...]:
        return self.opening, *self.other_tags


def recognise_format(template: str) -> str | None:
    """The `tool_call_parser` for a chat template, from the markup in its source."""
    if harmony.is_harmony_template(template):
        return harmony.PARSER
    if "[TOOL_CALLS]" in template:
        return "mistral"
    if "<|tool_call>call:" in template:
        return "gemma4"
    if "<tool_call>" in template and "<arg_key>" in template:
        return "glm45"
    if "<tool_call>" in template:
        return "qwen3_xml" if "<function=" in template else "hermes"
    if "<|start_header_id|>" in template and '"parameters": ' in template:
        return "llama3_json"
    if "<function_calls>" in template and "<functions>" in template and "<invoke" not in template:
        return "olmo3"
    if _CALLS_BEGIN in template:
        return "deepseek_v3" if "```json" in template else "deepseek_v31"
    return None


def call_format(parser: str, template: str) -> CallFormat:
    if parser == "mistral":
        return _MISTRAL_ARGS if "[ARGS]" in template else _MISTRAL_LIST
    return _BY_PARSER.get(parser, TAGGED)


def call_of(value: object) -> Call:
    """From an object with a name and arguments, however the model has spelled those."""
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise NotACallError
    key = "arguments" if "arguments" in value else "parameters"
    if key not in value and value.keys() - {"name", "type", "id"}:
        raise NotACallError  # Its arguments are somewhere else, and would be lost.
    arguments = value.get(key)
    if isinstance(arguments, str):
        arguments = load_json(arguments)
    if not isinstance(arguments, dict | None) or not FUNCTION_NAME.fullmatch(name):
        raise NotACallError
    return Call(name, arguments or {})


def arguments_text(arguments: object) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False, default=str)


def _read_tagged(reader: Reader, functions: Functions) -> Reading[list[Call]]:
    """Hermes has JSON between the tags, and Qwen's later models have XML."""
    yield from reader.space()
    if (yield from reader.accept("<function=")):
        calls = [(yield from _read_xml(reader, functions))]
    else:
        calls = yield from _read_json(reader)
    yield from reader.space()
    # Models often end their turn without the closing tag.
    if not (yield from reader.accept("</tool_call>")) and (yield from reader.peek()):
        raise NotACallError
    return calls


def _read_xml(reader: Reader, functions: Functions) -> Reading[Call]:
    name = yield from _read_name(reader)
    yield from reader.expect(">")
    schema, arguments = functions[name].parameters if name in functions else {}, {}
    yield from reader.space()
    while (yield from reader.accept("<parameter=")):
        key = yield from reader.run_of(_UP_TO_A_BRACKET)
        yield from reader.expect(">")
        text = yield from _read_up_to(reader, "</parameter>")
        # Only one line break on each side is markup. A value may be code, with its indentation.
        text = text.removeprefix("\n").removesuffix("\n")
        arguments[key] = typed_argument(text, key, schema)
        yield from reader.space()
    yield from reader.expect("</function>")
    return Call(name, arguments)


def _read_glm(reader: Reader, functions: Functions) -> Reading[list[Call]]:
    """A name, and then each key and each value between tags. Strings have no quotes."""
    yield from reader.space()
    if (yield from reader.peek()) == "{":  # As a grammar writes it.
        return (yield from _read_tagged(reader, functions))
    name = yield from _read_name(reader)
    schema, arguments = functions[name].parameters if name in functions else {}, {}
    yield from reader.space()
    while (yield from reader.accept("<arg_key>")):
        key = (yield from _read_up_to(reader, "</arg_key>")).strip()
        yield from reader.expect("<arg_value>")
        text = yield from _read_up_to(reader, "</arg_value>")
        arguments[key] = typed_argument(text, key, schema)
        yield from reader.space()
    yield from reader.expect("</tool_call>")  # Nothing else shows that no argument is missing.
    return [Call(name, arguments)]


def _read_gemma(reader: Reader, _functions: Functions) -> Reading[list[Call]]:
    yield from reader.expect("call:")
    name = yield from _read_name(reader)
    arguments = yield from read_object(reader)
    yield from reader.space()
    if not (yield from reader.accept("<tool_call|>")) and (yield from reader.peek()):
        raise NotACallError
    return [Call(name, arguments)]


def _read_deepseek(reader: Reader, _functions: Functions) -> Reading[list[Call]]:
    calls: list[Call] = []
    while True:
        yield from reader.expect(_CALL_BEGIN)
        name = yield from _read_name(reader)
        yield from reader.expect(_SEPARATOR)
        yield from reader.space()
        # Before V3.1, that was the tool's type. Its name comes next, and the JSON has a fence.
        if is_fenced := name == "function" and (yield from reader.peek()) != "{":
            name = yield from _read_name(reader)
            yield from reader.expect("```json")
            yield from reader.space()
        calls.append(call_of({"name": name, "arguments": (yield from reader.json_text())}))
        if is_fenced:
            yield from reader.expect("```")
        yield from reader.expect(_CALL_END)
        yield from reader.space()
        if (yield from reader.accept(_CALLS_END)) or not (yield from reader.peek()):
            return calls


def _read_olmo(reader: Reader, functions: Functions) -> Reading[list[Call]]:
    """Calls as in Python, one to a line."""
    calls: list[Call] = []
    while True:
        calls.append((yield from _read_python(reader, functions)))
        yield from reader.space()
        if (yield from reader.accept("</function_calls>")) or not (yield from reader.peek()):
            return calls


def _read_python(reader: Reader, functions: Functions) -> Reading[Call]:
    yield from reader.space()
    name = yield from reader.run_of(_UP_TO_A_PARENTHESIS)
    yield from reader.expect("(")
    # A tool's own name may have parentheses.
    while name not in functions and any(known.startswith(f"{name}(") for known in functions):
        name += "(" + (yield from reader.run_of(_UP_TO_A_PARENTHESIS))
        yield from reader.expect("(")
    if (yield from reader.peek()) == "{":  # As a grammar writes it.
        arguments = load_json((yield from reader.json_text()))
        yield from reader.expect(")")
    else:
        arguments = yield from read_keywords(reader)
    return call_of({"name": name.strip(), "arguments": arguments})


def _read_llama(reader: Reader, functions: Functions) -> Reading[list[Call]]:
    """Nothing but its name tells such a call from an answer in JSON."""
    calls = []
    yield from reader.space()
    while True:
        calls += yield from _read_json(reader)
        if any(call.name not in functions for call in calls[-1:]):
            raise NotACallError
        yield from reader.space()
        yield from reader.accept(";")
        yield from reader.space()
        if (yield from reader.peek()) != "{":
            return calls


def _read_mistral(reader: Reader, _functions: Functions) -> Reading[list[Call]]:
    """Earlier models write a list in JSON. Later ones write a name, and then its arguments."""
    yield from reader.space()
    if (yield from reader.peek()) in ("[", "{"):
        return (yield from _read_json(reader))
    name = yield from _read_name(reader)
    if (yield from reader.accept("[CALL_ID]")):
        yield from _read_name(reader)
    yield from reader.accept("[ARGS]")
    yield from reader.space()
    return [call_of({"name": name, "arguments": (yield from reader.json_text())})]


def _read_json(reader: Reader) -> Reading[list[Call]]:
    value = load_json((yield from reader.json_text()))
    return [*map(call_of, value if value and isinstance(value, list) else [value])]


def _read_up_to(reader: Reader, closing: str) -> Reading[str]:
    """The text before the closing tag, which is read too."""
    parts: list[str] = []
    yield from reader.until((closing,), parts.append)
    yield from reader.expect(closing)
    return "".join(parts)


def _read_name(reader: Reader) -> Reading[str]:
    name = (yield from reader.run_of(_NAME_CHARACTERS)).strip()
    if not FUNCTION_NAME.fullmatch(name):
        raise NotACallError
    return name


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
# XML writes a string without quotes, so a JSON Schema cannot guide it. A forced call is JSON
# between the same tags, which is also the layout for a model whose own format is unknown.
TAGGED = CallFormat(
    "<tool_call>",
    ("</tool_call>",),
    _read_tagged,
    CallLayout(f"<tool_call>\n{_NAME}", _ARGUMENTS, "}\n</tool_call>", "\n"),
)
_GLM = CallFormat(
    "<tool_call>",
    ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    _read_glm,
    TAGGED.layout,
)
_GEMMA = CallFormat(
    "<|tool_call>",
    ("<tool_call|>", QUOTE),
    _read_gemma,
    CallLayout("<|tool_call>call:", "", "<tool_call|>", ""),
)
_OLMO = CallFormat(
    "<function_calls>",
    ("</function_calls>",),
    _read_olmo,
    CallLayout("", "(", ")", "\n", before_all="<function_calls>", after_all="</function_calls>"),
)
_LLAMA = CallFormat(
    "<|python_tag|>",
    (),
    _read_llama,
    CallLayout(_NAME, '", "parameters": ', "}", None),
    may_be_bare=True,
)
_MISTRAL_LIST = CallFormat(
    "[TOOL_CALLS]",
    ("[CALL_ID]", "[ARGS]"),
    _read_mistral,
    CallLayout(_NAME, _ARGUMENTS, "}", ", ", before_all="[TOOL_CALLS][", after_all="]"),
)
_MISTRAL_ARGS = CallFormat(
    "[TOOL_CALLS]",
    ("[CALL_ID]", "[ARGS]"),
    _read_mistral,
    CallLayout("[TOOL_CALLS]", "[ARGS]", "", ""),
)
_DEEPSEEK_V31 = CallFormat(
    _CALLS_BEGIN,
    (_CALLS_END, _CALL_BEGIN, _CALL_END, _SEPARATOR),
    _read_deepseek,
    CallLayout(_CALL_BEGIN, _SEPARATOR, _CALL_END, "", _CALLS_BEGIN, _CALLS_END),
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    layout=_DEEPSEEK_V31.layout._replace(
        before_name=f"{_CALL_BEGIN}function{_SEPARATOR}",
        before_arguments="\n```json\n",
        after_arguments=f"\n```{_CALL_END}",
        separator="\n",
    ),
)
_BY_PARSER = {
    "llama3_json": _LLAMA,
    "glm45": _GLM,
    "glm47": _GLM,
    "olmo3": _OLMO,
    "gemma4": _GEMMA,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v31": _DEEPSEEK_V31,
}
CALL_TAGS = tuple(tag for each in (*_BY_PARSER.values(), _MISTRAL_ARGS) for tag in each.tags)
