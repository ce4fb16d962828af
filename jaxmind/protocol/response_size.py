"""The limit on what one request or row may get back, so that it cannot fill the host's memory.

Sizes are estimated from counts of tokens and logprobs, and so are known before any JSON exists.
"""

from typing import NamedTuple

from jaxmind.protocol.errors import ApiError
from jaxmind.sampling_params import SamplingParams

MAX_RESPONSE_BYTES = 128 << 20
TOKEN_BYTES = 8  # A token's text, or its id.
CHUNK_BYTES = 200  # What surrounds each delta of a stream.
_LOGPROB_BYTES = 32
_LOGPROB_OBJECT_BYTES = 64
# Most answers end long before `max_tokens`, so a request is refused in advance only if answers of
# this length would pass the limit. The server counts longer ones as they grow.
_ASSUMED_ANSWER_TOKENS = 1024


class ResponseSize(NamedTuple):
    prompt_bytes: int  # All that repeats or scores the prompts.
    bytes_per_token: int  # For each generated token.

    def with_tokens(self, generated: int) -> int:
        return self.prompt_bytes + generated * self.bytes_per_token


def logprob_bytes(alternatives: int | None, *, as_objects: bool = False) -> int:
    """For one position. A chat and vLLM's `prompt_logprobs` write each logprob as an object."""
    if alternatives is None:
        return 0
    return (1 + alternatives) * (_LOGPROB_OBJECT_BYTES if as_objects else _LOGPROB_BYTES)


def longest_answers(
    prompts: list[list[int]], params: SamplingParams, max_model_len: int
) -> list[int]:
    """For each prompt, the most tokens that one of its samples can have."""
    return [min(params.max_tokens or max_model_len, max_model_len - len(ids)) for ids in prompts]


def check_response_size(
    size: ResponseSize, longest: list[int], params: SamplingParams, *, stream: bool = False
) -> None:
    """Refuse in advance. `longest` is what `longest_answers` gives."""
    if stream:  # Tokens leave as they come, so only the first ones count.
        lengths = [1] * len(longest)
    elif params.ignore_eos:
        lengths = longest
    else:
        assumed = max(_ASSUMED_ANSWER_TOKENS, params.min_tokens)
        lengths = [min(tokens, assumed) for tokens in longest]
    expected = size.with_tokens(params.n * sum(lengths))
    if expected > MAX_RESPONSE_BYTES:
        if size.prompt_bytes > expected // 2:
            remedy = "ask for fewer logprobs, samples or prompts, or for less about the prompt"
        else:
            remedy = "ask for fewer logprobs, samples or prompts, or lower max_tokens"
        raise too_large(f"the response would take about {expected / 2**20:.0f} MiB", remedy)


def too_large(problem: str, remedy: str) -> ApiError:
    message = f"{problem}, and the limit is {MAX_RESPONSE_BYTES / 2**20:g} MiB: {remedy}"
    return ApiError(message, code="response_too_large")
