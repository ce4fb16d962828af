"""Converts a pipeline's prompt (a string, a conversation or token ids) to token ids."""

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jaxmind.engine.input_processor import InputProcessor
from jaxmind.lmdeploy.chat_template import ChatTemplateConfig
from jaxmind.lmdeploy.inputs import read_ids, too_long
from jaxmind.text.chat import ChatTemplate
from jaxmind.text.messages import Message, is_conversation, read_messages, standard_role

logger = logging.getLogger(__name__)


class Prompter:
    def __init__(
        self, inputs: InputProcessor, template: ChatTemplateConfig, *, parse_special_tokens: bool
    ) -> None:
        self._inputs, self._template = inputs, template
        self._parse_special_tokens = parse_special_tokens
        hf = inputs.tokenizer and inputs.tokenizer.hf
        self._from_model = bool(hf and hf.chat_template) and not template.is_custom
        if hf and not hf.chat_template and not template.is_custom:
            logger.warning("This model has no chat template, so prompts run as plain text")
        end_of_turn = self._from_model and getattr(hf, "eot_token", None)
        self.stop_words = template.stop_words or ([str(end_of_turn)] if end_of_turn else None)

    def encode(self, prompt: Any, preprocess: bool, variables: Mapping[str, Any]) -> list[int]:
        if has_image(prompt):
            raise ValueError("the prompt has an image, and jaxmind runs only the text model")
        if not is_textual(prompt):
            return read_ids(prompt, self._inputs)
        messages = as_messages(prompt)
        skip_template = not preprocess or self._is_bare(messages)
        if variables and (skip_template or not self._from_model):
            raise ValueError(f"{', '.join(variables)} needs the model's own chat template")
        if skip_template:
            return self._tokenize(
                "".join(message["content"] for message in messages), add_special_tokens=True
            )
        # The model's own template has already written any BOS.
        return self._tokenize(
            self._render(messages, variables), add_special_tokens=not self._from_model
        )

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """Apply the chat template. A final message from the assistant is left open to continue."""
        # LMDeploy's templates write the system markers even if there is no instruction.
        instruction = self._template.meta_instruction or (None if self._from_model else "")
        if instruction is not None and standard_role(messages[0]["role"]) != "system":
            messages = [{"role": "system", "content": instruction}, *messages]
        if ends_with_reply(messages) and not variables.get("add_generation_prompt"):
            variables = {"continue_final_message": True, **variables}
        return self._chat_template.render(messages, variables)

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        has_turns = self._from_model or self._template.is_custom
        return ChatTemplate(
            self._inputs.require_tokenizer("a text prompt"),
            parse_special_tokens=self._parse_special_tokens or not has_turns,
            custom=None if self._from_model else self._template.render,
        )

    def _is_bare(self, messages: list[Message]) -> bool:
        completes = self._template.capability == "completion"
        return completes and all(standard_role(m["role"]) != "system" for m in messages)

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        tokenizer = self._inputs.require_tokenizer("a text prompt")
        if not self._inputs.might_fit(text):
            raise too_long(f"{len(text)} characters", self._inputs)
        bos = tokenizer.hf.bos_token
        add_special_tokens = add_special_tokens and not (bos and text.startswith(bos))
        [ids] = tokenizer.encode([text], add_special_tokens=add_special_tokens)
        return self._inputs.token_ids(ids, "the prompt")


def is_textual(prompt: object) -> bool:
    """Whether the prompt is a string or a list of messages, and not token ids."""
    return isinstance(prompt, str) or is_conversation(prompt)


def has_image(prompt: object) -> bool:
    """LMDeploy's vision pipeline takes a pair of a text and one or more PIL images."""
    if not isinstance(prompt, tuple) or len(prompt) != 2:
        return False
    parts = (x for part in prompt for x in (part[:1] if isinstance(part, list) else [part]))
    return any(type(part).__module__.startswith("PIL.") for part in parts)


def as_messages(prompt: object) -> list[Message]:
    return read_messages(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    )


def ends_with_reply(messages: list[Message]) -> bool:
    return standard_role(messages[-1]["role"]) == "assistant"
