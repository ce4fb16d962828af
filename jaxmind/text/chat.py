"""Turns a conversation into a prompt, for every entry point.

The prompt is the one that transformers renders, except that special tokens in a user's or a tool's
message, and in the tools' definitions, are encoded as ordinary text. If the template would leave a
message out, that is an error.
"""

import inspect
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from jaxmind.sampling_params import SamplingParams
from jaxmind.text.escaping import MARKER, escape
from jaxmind.text.harmony.conversation import fit_messages, fit_variables
from jaxmind.text.harmony.markup import is_harmony_template
from jaxmind.text.messages import (
    Message,
    ParsedArguments,
    called_functions,
    plain_data,
    read_messages,
    standard_role,
)
from jaxmind.text.replies.formats import arguments_text, call_format, recognise_format
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.text.tokenizer_loading import missing_template_remedy
from jaxmind.tools import describe_tool
from jaxmind.validation import brief

logger = logging.getLogger(__name__)

Variables = Mapping[str, Any]

# The caller writes these roles' messages. Any other role may carry untrusted text.
_TRUSTED_ROLES = ("system", "developer", "assistant", "gpt")
# In harmony the template writes all of a reply's markup, so a tag in the reply can only be a quote.
_INSTRUCTING_ROLES = ("system", "developer")
_ATTACHMENTS = ("tools", "documents")
_OPTIONS = ("add_generation_prompt", "continue_final_message", "chat_template")
# A sentinel is appended to a message's text or to a called function's name. If it appears in the
# prompt, the template has written that part.
_SENTINEL = re.compile(rf"{MARKER}(\d+text|\d+call\d+)z")
# Each search reads the whole prompt. A template writes all calls alike, so the latest few tell.
_MAX_SEARCHED_CALLS = 64
_READS_THINKING = re.compile(r"(?<![\w.])thinking is defined")
_MAX_WARNINGS = 100  # Bounds the set of warnings, since clients can send any variable name.


class ChatTemplate:
    """Renders the model's own chat template, or calls the function `custom` instead."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        parse_special_tokens: bool = False,
        custom: Callable[[list[Message]], str] | None = None,
    ) -> None:
        self._tokenizer, self._custom = tokenizer, custom
        self._parse_special_tokens = parse_special_tokens
        self._warned: set[str] = set()

    def render(self, conversation: object, variables: Variables | None = None) -> str:
        """The prompt for the assistant's turn, with all its special tokens. It may contain
        `escaping.MARKER`, so it must be tokenized with `Tokenizer.encode`, which removes that."""
        variables = self._read_variables(variables)
        if not (self._custom or self._tokenizer.hf.chat_template or variables.get("chat_template")):
            remedy = missing_template_remedy(self._tokenizer.hf)
            raise ValueError(f"this model has no chat template: {remedy}")
        source = self._template_source(variables)
        is_harmony = is_harmony_template(variables.get("chat_template") or source)
        trusted = _INSTRUCTING_ROLES if is_harmony else _TRUSTED_ROLES
        messages = [self._prepare(each, source, trusted) for each in read_messages(conversation)]
        if is_harmony:
            messages, variables = fit_messages(messages), fit_variables(variables)
        for name in variables.keys() & _ATTACHMENTS:
            variables[name] = self._escape_control_tokens(variables[name])
        prompt = self._render_with_fallback(messages, variables)
        written = self._written_parts(messages, variables)
        if self._write_out_dropped_calls(messages, variables, written):
            prompt = self._apply(messages, variables)
            written = self._written_parts(messages, variables)
        self._check_nothing_is_dropped(messages, written)
        for name in _ATTACHMENTS:
            if variables.get(name) and self._apply(messages, {**variables, name: None}) == prompt:
                raise ValueError(
                    f"the chat template has no place for {name}: describe them in a message"
                )
        return prompt

    def mentions(self, variable: str) -> bool:
        return variable in self._template_source({})

    def _template_source(self, variables: Variables) -> str:
        if self._custom:
            return ""
        return (variables.get("chat_template") or "") + self._tokenizer.template_source

    def _read_variables(self, given: Variables | None) -> dict[str, Any]:
        if not isinstance(given, Mapping | None):
            raise ValueError(f"chat_template_kwargs={brief(given)} is invalid: use a dict")
        variables = plain_data(given or {})
        if not isinstance(override := variables.get("chat_template"), str | None):
            raise ValueError(f"chat_template={brief(override)} is invalid: use a template's text")
        # Some templates treat any value but None as having tools.
        if tools := variables.pop("tools", None):
            variables["tools"] = [*map(describe_tool, tools)] if isinstance(tools, list) else tools
        source = self._template_source(variables)
        # DeepSeek V3.1's switch has a name of its own.
        is_renamed = "enable_thinking" in variables and "enable_thinking" not in source
        if is_renamed and _READS_THINKING.search(source):
            variables.setdefault("thinking", variables.pop("enable_thinking"))
        # `reasoning_effort` comes with `enable_thinking`, and a template needs only one of them.
        has_effort = "reasoning_effort" in variables and "reasoning_effort" in source
        implied = "enable_thinking" if has_effort else "reasoning_effort"
        for name in variables.keys() - {*_OPTIONS, *_ATTACHMENTS}:
            if name in self._tokenizer_arguments:
                raise ValueError(f"chat_template_kwargs may not set {name}: leave it out")
            if name != implied and str(name) not in source:
                self._warn_once(f"The chat template has no use for {brief(name)}")
        return {"add_generation_prompt": not variables.get("continue_final_message"), **variables}

    def _prepare(self, message: Message, source: str, trusted: tuple[str, ...]) -> Message:
        def is_known(role: str) -> bool:
            return f"'{role}'" in source or f'"{role}"' in source

        message["role"] = standard_role(message["role"], is_known)
        return message if message["role"] in trusted else self._escape_control_tokens(message)

    def _escape_control_tokens(self, value: Any) -> Any:
        return value if self._parse_special_tokens else escape(value, self._control_tokens)

    def _render_with_fallback(self, messages: list[Message], variables: Variables) -> str:
        """Render with each tool call's arguments as a mapping, which most templates expect. If the
        template fails on that, or prints Python's repr of it, change the arguments to JSON text in
        `messages` and render again."""
        functions = [
            function
            for message in messages
            for function in called_functions(message)
            if isinstance(function["arguments"], dict)
        ]
        try:
            prompt = self._apply(messages, variables)
        except ValueError:
            if not functions:
                raise
        else:
            all_arguments = (function["arguments"] for function in functions)
            parsed = [each for each in all_arguments if isinstance(each, ParsedArguments) and each]
            if not any(repr(arguments) in prompt for arguments in parsed[-_MAX_SEARCHED_CALLS:]):
                return prompt
        for function in functions:
            arguments = function["arguments"]
            function["arguments"] = (
                arguments.text
                if isinstance(arguments, ParsedArguments)
                else json.dumps(arguments, ensure_ascii=False, default=str)
            )
        return self._apply(messages, variables)

    def _written_parts(self, messages: list[Message], variables: Variables) -> set[str]:
        """Render again with a sentinel after each message and call, and return those that show.
        Searching for a message's own text would be unreliable: templates trim it, and a short one
        may also occur in the template itself."""
        marked = [_with_sentinels(message, index) for index, message in enumerate(messages)]
        return set(_SENTINEL.findall(self._apply(marked, variables)))

    def _write_out_dropped_calls(
        self, messages: list[Message], variables: Variables, found: set[str]
    ) -> bool:
        """Some templates, such as SmolLM3's, describe tools but expect an earlier call in the text
        of its message. Put such calls there, as the model wrote them. True if there were any."""
        dropped = [
            message
            for index, message in enumerate(messages)
            if called_functions(message) and f"{index}call0" not in found
        ]
        source = variables.get("chat_template") or self._template_source(variables)
        if not (dropped and variables.get("tools") and (parser := recognise_format(source))):
            return False
        for message in dropped:
            functions = self._escape_control_tokens(called_functions(message))
            calls = [(each["name"], arguments_text(each["arguments"])) for each in functions]
            text = call_format(parser, source).layout.write(calls)
            message["content"] = "\n".join(filter(None, (message["content"], text)))
            del message["tool_calls"]
        return True

    def _check_nothing_is_dropped(self, messages: list[Message], found: set[str]) -> None:
        for index, message in enumerate(messages):
            calls = [f"{index}call{i}" in found for i in range(len(called_functions(message)))]
            lost_text = bool(message["content"].strip()) and f"{index}text" not in found
            if lost_text and not any(calls):
                raise ValueError(
                    f"the chat template leaves out message {index}, whose role is "
                    f"{brief(message['role'])}: change its role, or put its text in another message"
                )
            if lost_text:
                self._warn_once("The chat template leaves out the text beside a tool call")
            if not all(calls):
                self._warn_once("The chat template leaves out tool_calls of earlier messages")

    def _apply(self, messages: list[Message], variables: Variables) -> str:
        if self._custom:
            return self._custom(messages)
        try:
            return self._tokenizer.hf.apply_chat_template(messages, tokenize=False, **variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template refused the conversation: {error}") from error

    @cached_property
    def _tokenizer_arguments(self) -> set[str]:
        """The keywords that `apply_chat_template` takes itself, and the template never sees."""
        return {*inspect.signature(self._tokenizer.hf.apply_chat_template).parameters}

    @cached_property
    def _control_tokens(self) -> list[str]:
        """The text of each token with which a message could imitate the template's own markup."""
        tokenizer = self._tokenizer
        token_texts = {*tokenizer.special_ids, *self._turn_delimiters()}
        if getattr(tokenizer.hf, "sanitize_control_tokens", False):
            token_texts |= {text for text in tokenizer.added_ids if self.mentions(text)}
        return sorted(text for text in token_texts if len(text.strip()) > 1)

    def _turn_delimiters(self) -> Iterator[str]:
        """The added tokens that the template puts directly before and after a user's text. DeepSeek
        does not mark these as special."""
        try:
            prompt = self._apply([{"role": "user", "content": MARKER}], self._read_variables(None))
        except ValueError:
            return
        before, _, after = prompt.partition(MARKER)
        for text in self._tokenizer.added_ids:
            if before.rstrip().endswith(text) or after.lstrip().startswith(text):
                yield text

    def _warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(text)
            logger.warning(text)


def effort_variables(reasoning_effort: object) -> dict[str, Any]:
    """The template variables for OpenAI's `reasoning_effort`. Most templates read only
    `enable_thinking`, so that is set too."""
    return {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}


def showing_tools(variables: Variables, params: SamplingParams) -> dict[str, Any]:
    """The template's variables, with the tools that the model is to see."""
    return {**variables, "tools": None if params.tool_choice == "none" else params.tools}


def _with_sentinels(message: Message, index: int) -> Message:
    marked = plain_data(message)
    if marked["content"].strip():
        marked["content"] += f"{MARKER}{index}textz"
    for i, function in enumerate(called_functions(marked)):
        function["name"] += f"{MARKER}{index}call{i}z"
    return marked
