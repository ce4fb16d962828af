"""How to sample one request. Values are checked, and normalised, whenever they are set."""

import copy
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from jaxmind.response_format import copy_response_format, read_response_format
from jaxmind.seeds import SEED
from jaxmind.setting_kinds import (
    BOOLEAN,
    TOKEN_IDS,
    Kind,
    integer,
    number,
    one_of,
    optional,
    strings,
)
from jaxmind.settings import setting, settings_of
from jaxmind.structured_outputs import StructuredOutputsParams as StructuredOutputsParams
from jaxmind.tools import TOOL_CALL_PARSERS, ToolChoice, check_tool_choice, check_tools
from jaxmind.validation import (
    brief,
    check_count,
    check_float,
    check_ids,
    check_int,
    check_names,
    check_numbers,
)
from jaxmind.vllm_keywords import SAMPLING

MAX_LOGPROBS = 1024
MAX_SAMPLES = 16384
MAX_PROCESSOR_ARGS = 8
MAX_BIASES = 1024  # Single tokens that one request may bias or ban.
# More than the engine can ban, since a list may repeat a word. The exact limits depend on the
# tokenizer, and this one refuses a huge list before anything is tokenized.
MAX_BAD_WORDS = 4096
_MAX_ALLOWED_IDS = 1 << 19  # More than any vocabulary has.


def _check_biases(name: str, biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise ValueError(f"{name}={brief(biases)} is invalid: map token ids to numbers")
    check_count(name, biases, MAX_BIASES)
    checked = {}
    for token, bias in biases.items():
        # The keys of a JSON object can only be strings.
        token = int(token) if isinstance(token, str) and token.isdecimal() else token
        bias = check_float(f"{name}[{token!r}]", bias, -math.inf, math.inf)
        checked[check_int(f"{name} key", token, 0)] = min(max(bias, -100.0), 100.0)
    return checked


def _check_structured_outputs(name: str, value: object) -> StructuredOutputsParams:
    if isinstance(value, Mapping):
        return StructuredOutputsParams(**{str(key): each for key, each in value.items()})
    if not isinstance(value, StructuredOutputsParams):
        raise ValueError(f"{name}={brief(value)} is invalid: use jaxmind.StructuredOutputsParams")
    return value


def _check_allowed_ids(name: str, ids: object) -> tuple[int, ...]:
    if not (allowed := check_ids(name, ids, _MAX_ALLOWED_IDS)):
        raise ValueError(f"{name} is empty: list at least one token, or use None for all")
    return allowed


def _check_kept_tokens(name: str, count: object) -> int:
    if (kept := check_int(name, count, -1)) == 0:
        raise ValueError(f"{name}=0 is invalid: use at least 1, or -1 for as many as fit")
    return kept


def _check_response_format(_name: str, response_format: Any) -> Any:
    read_response_format(response_format)
    return copy_response_format(response_format)


@dataclass
class SamplingParams:
    """Where vLLM has a field of the same name, it means the same.

    Fields may be assigned to, and a request keeps the values that it was submitted with. Lists and
    mappings are copied, so changing the caller's own later changes no request either.
    """

    temperature: float = setting(
        1.0,
        number(0, 1e6),
        "Divides the logits; 0 is greedy.",
        always_stored=True,
        model_default=True,
    )
    max_tokens: int | None = setting(
        64,
        optional(integer(1)),
        "Most tokens to generate.",
        lmdeploy_name="max_new_tokens",
        command_default="to the end of the answer",
        always_stored=True,
    )
    ignore_eos: bool = setting(
        False, BOOLEAN, "Go on past end-of-sequence tokens.", always_stored=True
    )
    n: int = setting(
        1,
        integer(1, MAX_SAMPLES),
        "Completions per prompt.",
        always_stored=True,
        shapes_response=True,
    )
    top_k: int = setting(
        0,
        integer(-1),
        "Keep the k likeliest tokens; 0 or -1 keeps all.",
        none_is_default=True,
        always_stored=True,
        model_default=True,
    )
    top_p: float = setting(
        1.0,
        number(0, 1),
        "Keep the likeliest tokens that add up to this probability.",
        none_is_default=True,
        always_stored=True,
        model_default=True,
    )
    min_p: float = setting(
        0.0,
        number(0, 1),
        "Drop tokens less likely than this share of the likeliest.",
        none_is_default=True,
        always_stored=True,
        model_default=True,
    )
    seed: int | None = setting(
        None,
        optional(SEED),
        "Makes the draws repeatable.",
        lmdeploy_name="random_seed",
        always_stored=True,
    )
    stop: str | Sequence[str] | None = setting(
        (),
        strings(),
        "Text that ends the completion.",
        lmdeploy_name="stop_words",
        always_stored=True,
    )
    stop_token_ids: Sequence[int] | None = setting(
        (), TOKEN_IDS, "A token that ends the completion.", always_stored=True
    )
    bad_words: Sequence[str] | None = setting(
        (), strings(MAX_BAD_WORDS), "A word that is never generated.", always_stored=True
    )
    logit_bias: Mapping[int, float] | None = setting(
        None,
        optional(Kind(_check_biases, json.loads)),
        "Token id to a bias on its logit.",
        always_stored=True,
    )
    min_tokens: int = setting(
        0,
        integer(0),
        "Tokens to generate before a stop can end the completion.",
        lmdeploy_name="min_new_tokens",
        none_is_default=True,
        always_stored=True,
    )
    repetition_penalty: float = setting(
        1.0,
        number(1e-6, 1e6),
        "Above 1, discourages tokens of prompt and output.",
        none_is_default=True,
        always_stored=True,
        model_default=True,
    )
    frequency_penalty: float = setting(
        0.0,
        number(-2, 2),
        "Taken from a logit for each time it was generated.",
        none_is_default=True,
        always_stored=True,
        model_default=True,
    )
    presence_penalty: float = setting(
        0.0,
        number(-2, 2),
        "Taken from a logit once it has been generated.",
        none_is_default=True,
        always_stored=True,
        model_default=True,
    )
    logprobs: int | None = setting(
        None,
        optional(integer(0, MAX_LOGPROBS)),
        "Report log-probabilities, with this many alternatives.",
        always_stored=True,
        shapes_response=True,
    )
    prompt_logprobs: int | None = setting(
        None,
        optional(integer(0, MAX_LOGPROBS)),
        "The same for the prompt's tokens.",
        always_stored=True,
        shapes_response=True,
    )
    logprobs_mode: str = setting(
        "raw",
        one_of("raw", "sampled"),
        "raw: the model's; sampled: the distribution drawn from.",
        always_stored=True,
    )
    response_format: Mapping[str, Any] | None = setting(
        None,
        optional(Kind(_check_response_format, json.loads)),
        "A schema or grammar to follow.",
        always_stored=True,
    )
    # For the engine's hooks, and so without flags.
    processor_args: Sequence[float] | None = setting(
        (), Kind(partial(check_numbers, most=MAX_PROCESSOR_ARGS))
    )
    hidden_states: bool = setting(False, BOOLEAN, returns_arrays=True)
    prompt_hidden_states: bool = setting(False, BOOLEAN, returns_arrays=True)

    thinking_token_budget: int | None = setting(
        None, optional(integer(0)), "Close the model's thought after this many tokens."
    )
    spare_thinking: bool = setting(
        False, BOOLEAN, "Let the model think before stop strings and a grammar apply."
    )
    tool_call_parser: str | None = setting(
        None,
        optional(one_of(*TOOL_CALL_PARSERS)),
        "The format of tool calls.",
        command_default="recognised from the model",
    )
    # `LLM.chat`, rows and HTTP requests also give the tools to the chat template.
    tools: Sequence[Any] | None = setting((), Kind(check_tools))
    tool_choice: ToolChoice | None = setting("auto", Kind(check_tool_choice), none_is_default=True)
    parallel_tool_calls: bool | None = setting(True, BOOLEAN, none_is_default=True)

    structured_outputs: StructuredOutputsParams | None = setting(
        None, optional(Kind(_check_structured_outputs)), python_only=True
    )
    allowed_token_ids: Sequence[int] | None = setting(
        None,
        optional(Kind(_check_allowed_ids, int, is_list=True)),
        "A token that may be generated; by default, all may.",
    )
    truncate_prompt_tokens: int | None = setting(
        None,
        optional(Kind(_check_kept_tokens, int)),
        "Keep only this many of the prompt's last tokens; -1 keeps what fits.",
    )
    skip_special_tokens: bool = setting(True, BOOLEAN, "Leave special tokens out of the text.")
    spaces_between_special_tokens: bool = setting(True, BOOLEAN)
    include_stop_str_in_output: bool = setting(False, BOOLEAN, "Keep the stop in the text.")
    detokenize: bool = setting(True, BOOLEAN, python_only=True)
    separate_reasoning: bool = setting(True, BOOLEAN)
    seed_stream: int = setting(
        0,
        integer(0),
        "Which of the seed's random streams the first sample takes; the others take the next.",
        none_is_default=True,
        shapes_response=True,
    )
    # For an engine with `enable_return_routed_experts`, which None follows.
    return_routed_experts: bool | None = setting(None, optional(BOOLEAN), returns_arrays=True)
    routed_experts_prompt_start: int = setting(
        0, integer(0), none_is_default=True, returns_arrays=True
    )

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        _check_fields(cls, keywords)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self._check_together()

    def __setattr__(self, name: str, value: Any) -> None:
        """Fields that depend on each other may be assigned in any order, so `submitted` checks
        them together."""
        if (declared := settings_of(type(self)).get(name)) is None:
            _check_fields(type(self), [name])
        else:
            vars(self)[name] = declared.checked(name, value)

    def __copy__(self) -> Self:
        """Cheap, since a call may copy one for each of its prompts."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), logit_bias=copy.copy(self.logit_bias))
        return twin

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def _check_together(self) -> None:
        if self.min_tokens and self.max_tokens is not None:
            check_int("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.seed_stream and self.seed is None:
            raise ValueError("seed_stream needs a seed: set that too")
        if self.structured_outputs and self.response_format:
            raise ValueError("structured_outputs and response_format clash: give one")
        if not self.detokenize and (self.stop or self.tools):
            raise ValueError(f"{'stop' if self.stop else 'tools'} needs detokenize=True")


def submitted(params: SamplingParams) -> SamplingParams:
    """A checked copy for the engine to keep, with any grammar in `response_format`."""
    own = copy.copy(params)
    own._check_together()
    if grammar := own.structured_outputs:
        vars(own).update(response_format=grammar.response_format, structured_outputs=None)
    return own


def _check_fields(record_type: type, names: Iterable[str]) -> None:
    for name in names:
        if name in SAMPLING:
            raise ValueError(f"{name} is not supported: {SAMPLING[name]}")
    check_names(names, settings_of(record_type), "sampling parameter")


def whole_answer_params(given: Mapping[str, Any]) -> SamplingParams:
    """For commands and jobs, where an answer runs to its end unless `given` has `max_tokens`."""
    keywords: dict[str, Any] = {"max_tokens": None, **given}
    return submitted(SamplingParams(**keywords))
