"""Shares out a chat's options between the chat template and the sampling parameters."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxmind.sampling_params import SamplingParams
from jaxmind.text.replies.formats import recognise_format
from jaxmind.tools import ToolChoice
from jaxmind.validation import brief, check_flag


def template_variables(kwargs: Mapping[str, Any] | None, **keywords: Any) -> dict[str, Any]:
    """`chat_template_kwargs`, with those of `LLM.chat`'s keywords that were given."""
    if not isinstance(kwargs, Mapping | None):
        raise ValueError(f"chat_template_kwargs={brief(kwargs)} is invalid: use a dict")
    variables = dict(kwargs or {})
    for name, value in keywords.items():
        if value is not None and variables.setdefault(name, value) != value:
            raise ValueError(f"{name} differs from chat_template_kwargs: give one")
    for name in ("add_generation_prompt", "continue_final_message"):
        check_flag(name, variables.get(name) or False)
    return variables


def with_tools(
    each: list[SamplingParams], variables: Mapping[str, Any], tool_choice: ToolChoice | None
) -> list[SamplingParams]:
    """The parameters, with the tools among `variables` and the format of their template."""
    given = {"tools": variables.get("tools"), "tool_choice": tool_choice}
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    template = variables.get("chat_template")
    parser = recognise_format(template) if isinstance(template, str) else None
    if not (changes or parser):
        return each
    changed = {
        key: replace(params, **changes, tool_call_parser=params.tool_call_parser or parser)
        for key, params in {id(params): params for params in each}.items()
    }
    return [changed[id(params)] for params in each]
