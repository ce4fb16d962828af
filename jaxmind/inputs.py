"""vLLM's ways to give a prompt, and to say how it is tokenized."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from jaxmind.validation import brief, check_flag, check_names
from jaxmind.vllm_keywords import PROMPT, TOKENIZATION, without_lacking


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # Only for the output to report.


class Tokenization(NamedTuple):
    """What `tokenization_kwargs` asks for."""

    add_special_tokens: bool
    truncate_prompt_tokens: int | None  # Unchecked.


def bare_prompt(prompt: Any) -> Any:
    """The ids or the text in a dict. Any other prompt stays as it is."""
    if not isinstance(prompt, Mapping):
        return prompt
    given = without_lacking(prompt, PROMPT)
    ids, text = given.pop("prompt_token_ids", None), given.pop("prompt", None)
    is_valid = isinstance(text, str) if ids is None else not isinstance(ids, str | Mapping)
    if given or not is_valid:
        remedy = "use a string, token ids, {'prompt': text} or {'prompt_token_ids': ids}"
        remedy = "give messages to chat" if "role" in prompt else remedy
        raise ValueError(f"{brief(prompt)} is not a prompt: {remedy}")
    return text if ids is None else ids


def text_of(prompt: object) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def read_tokenization(kwargs: object, *, add_special_tokens: bool) -> Tokenization:
    """`add_special_tokens` is the default."""
    if not isinstance(kwargs, Mapping | None):
        raise ValueError(f"tokenization_kwargs={brief(kwargs)} is invalid: use a dict")
    given = without_lacking(kwargs or {}, TOKENIZATION)
    check_names(given, (*Tokenization._fields, "truncation", "max_length"), "tokenization keyword")
    add_special_tokens = given.get("add_special_tokens", add_special_tokens)
    check_flag("add_special_tokens", add_special_tokens)
    check_flag("truncation", truncates := given.get("truncation", False))
    if "max_length" in given and not truncates:
        raise ValueError("max_length needs truncation=True")
    kept = given.get("max_length", -1) if truncates else given.get("truncate_prompt_tokens")
    return Tokenization(add_special_tokens, kept)
