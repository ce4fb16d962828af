"""From a request's `prompt` or `messages` to checked token ids."""

import inspect
from typing import TYPE_CHECKING, Any

from jaxmind.protocol.errors import RequestError
from jaxmind.protocol.fields import Fields
from jaxmind.text.tokenizer import plain_messages
from jaxmind.validation import brief, check_choice

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_prompts(body: Fields) -> list[Any]:
    """Each is a string or a list of integers."""
    prompt = body.require("prompt", str, list)
    prompts = [prompt] if isinstance(prompt, str) or _are_ids(prompt) else prompt
    if not all(isinstance(each, str) or _are_ids(each) for each in prompts):
        raise RequestError(
            f"prompt={brief(prompt)} is invalid: use a string, token ids, or a list of either",
            param="prompt",
        )
    return prompts


def read_messages(body: Fields, llm: "LLM") -> list[dict[str, Any]]:
    messages = plain_messages([*map(without_nulls, body.require("messages", list))])
    template = str(getattr(llm.tokenizer, "chat_template", None))
    for message in messages:
        check_choice("a message's role", message["role"], _ROLES)
        # OpenAI's newer name for it. A template silently drops a role that it does not know.
        if message["role"] == "developer" and "developer" not in template:
            message["role"] = "system"
    return messages


def without_nulls(message: Any) -> Any:
    """Clients send a reply back with `tool_calls` null, and templates only ask if it is there."""
    if not isinstance(message, dict):
        return message
    return {key: value for key, value in message.items() if value is not None or key == "content"}


def read_template_variables(body: Fields, llm: "LLM") -> dict[str, Any]:
    variables = body.take("chat_template_kwargs", dict, default={})
    # These are no variables: `chat_template`, for one, would run the client's own program.
    if variables and llm.tokenizer is not None:
        arguments = inspect.signature(llm.tokenizer.apply_chat_template).parameters
        if reserved := sorted(variables.keys() & arguments.keys()):
            raise RequestError(
                f"chat_template_kwargs may not set {reserved[0]}", param="chat_template_kwargs"
            )
    continuing = body.take("continue_final_message", bool, default=False)
    return variables | {
        "continue_final_message": continuing,
        "add_generation_prompt": body.take("add_generation_prompt", bool, default=not continuing),
    }


def _are_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and all(type(token) is int for token in prompt)
