"""From what a pipeline's user passes as a prompt to token ids."""

import logging
from collections.abc import Mapping
from typing import Any

from jaxmind.api.turbomind.chat_template import ChatTemplateConfig
from jaxmind.api.turbomind.inputs import read_ids, too_long
from jaxmind.engine.intake import Intake
from jaxmind.text.tokenizer import plain_messages

logger = logging.getLogger(__name__)

_BARE = ChatTemplateConfig("base")  # Joins the messages' contents, and adds nothing.


class Prompter:
    def __init__(self, intake: Intake, template: ChatTemplateConfig) -> None:
        self._intake, self._template = intake, template
        hf = intake.tokenizer and intake.tokenizer.hf
        self._from_model = bool(hf and hf.chat_template) and not template.is_custom
        if hf and not hf.chat_template and not template.is_custom:
            logger.warning("This model has no chat template, so prompts run as plain text")
        end_of_turn = self._from_model and getattr(hf, "eot_token", None)
        self.stop_words = template.stop_words or ([str(end_of_turn)] if end_of_turn else None)

    def encode(self, prompt: Any, preprocess: bool, variables: Mapping[str, Any]) -> list[int]:
        if not is_textual(prompt):
            return read_ids(prompt, self._intake)
        messages = as_messages(prompt)
        if not preprocess or self._is_bare(messages):
            return self._tokenize(_BARE.render(messages), opening=True)
        # The model's own template has already written any BOS.
        return self._tokenize(self.render(messages, variables), opening=not self._from_model)

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """A conversation that ends with the assistant's message is one for it to continue."""
        tokenizer = self._intake.require_tokenizer("a text prompt")
        if self._is_bare(messages):
            return _BARE.render(messages)
        # LMDeploy's own templates write the system markers even around no instruction.
        instruction = self._template.meta_instruction or (None if self._from_model else "")
        if instruction is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": instruction}, *messages]
        if not self._from_model:
            if variables:
                raise ValueError(f"{', '.join(variables)} needs the model's own chat template")
            return self._template.render(messages)
        if messages[-1]["role"] == "assistant":
            variables = {
                "add_generation_prompt": False,
                "continue_final_message": True,
                **variables,
            }
        return tokenizer.render_chat(messages, variables)

    def encode_sequel(self, text: str) -> list[int]:
        """Without the space that some tokenizers put before the start of a text."""
        anchor, whole = (self._tokenize(part, opening=False) for part in ("a", f"a{text}"))
        if whole[: len(anchor)] == anchor:
            return whole[len(anchor) :]
        return self._tokenize(text, opening=False)

    def _is_bare(self, messages: list[dict[str, Any]]) -> bool:
        completes = self._template.capability == "completion"
        return completes and all(message["role"] != "system" for message in messages)

    def _tokenize(self, text: str, *, opening: bool) -> list[int]:
        tokenizer = self._intake.require_tokenizer("a text prompt")
        if not self._intake.might_fit(text):
            raise too_long(f"{len(text)} characters", self._intake)
        bos = tokenizer.hf.bos_token
        opening = opening and not (bos and text.startswith(bos))
        [ids] = tokenizer.encode([text], add_special_tokens=opening)
        return self._intake.token_ids(ids, "the prompt")


def is_textual(prompt: object) -> bool:
    """Whether it is a string or a list of messages."""
    if isinstance(prompt, list | tuple):
        return bool(prompt) and isinstance(prompt[0], Mapping)
    return isinstance(prompt, str)


def as_messages(prompt: object) -> list[dict[str, Any]]:
    return plain_messages(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    )
