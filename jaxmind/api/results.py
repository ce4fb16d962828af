"""Turns the engine's updates into the records that `LLM` returns, in the reader's thread."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxmind.engine.request_state import RequestState, RequestUpdate
from jaxmind.outputs import Completion, Delta, HiddenStates, Output, set_origin
from jaxmind.vllm_outputs import Origin, Spell

_NO_PROMPT_FIELDS = dict.fromkeys(("prompt_logprobs", "prompt_top_logprobs"))


def delta_of(update: RequestUpdate) -> Delta:
    state = update.state
    is_first = state.sample == 0 and update.start == 0
    return Delta(
        **_completion_fields(update),
        **(_prompt_fields(state) if is_first else _NO_PROMPT_FIELDS),
        index=state.request.index,
        sample=state.sample,
    )


def outputs_of(
    updates: Iterable[RequestUpdate],
    prompts: Sequence[str | None],
    request_ids: Sequence[int],
    spell: Spell | None,
) -> list[Output]:
    """In the order of `prompts`. `updates` has the only update of each sample, in any order."""
    arrived: list[dict[int, RequestUpdate]] = [{} for _ in prompts]
    outputs: list[Any] = [None] * len(prompts)
    for update in updates:
        raise_engine_error(update)
        index = update.state.request.index
        samples = arrived[index]
        samples[update.state.sample] = update
        if len(samples) == update.state.request.params.n:  # Converted now, while the device works.
            outputs[index] = output_of(samples, prompts[index], request_ids[index], spell)
            samples.clear()
    return outputs


def output_of(
    updates: dict[int, RequestUpdate], prompt: str | None, request_id: int, spell: Spell | None
) -> Output:
    """`updates` has the only update of each sample."""
    samples = [Completion(**_completion_fields(updates[i])) for i in range(len(updates))]
    first = updates[0].state
    output = Output(
        **vars(samples[0]),
        **_prompt_fields(first),
        prompt_token_ids=first.request.prompt,
        samples=samples,
        prompt=prompt,
    )
    tops = first.request.params.logprobs, first.request.params.prompt_logprobs
    spell = None if tops == (None, None) else spell  # It keeps the tokenizer alive.
    set_origin(output, Origin(str(request_id), first.seq.num_cached_tokens, *tops, spell))
    return output


def raise_engine_error(update: RequestUpdate) -> None:
    """A request's own faults end it quietly, but the engine's are raised in its caller."""
    if (error := update.error) and error.code == "engine_error":
        raise error.__cause__ or RuntimeError(str(error))


def _completion_fields(update: RequestUpdate) -> dict[str, Any]:
    state, tokens, log, error = update.state, update.token_ids, update.logprobs, update.error
    hidden_states = None
    if state.request.params.hidden_states:
        first = len(state.request.prompt) - 1 + update.start  # The position that drew tokens[0].
        hidden_states = _hidden_states(state, first, first + len(tokens))
    return {
        "text": update.text,
        "token_ids": tokens,
        "finish_reason": update.finish_reason,
        "logprobs": None if log is None else log.chosen(),
        "top_logprobs": None if log is None else log.alternatives(tokens),
        "error": error and str(error),
        "error_code": error and error.code,
        "stop_reason": state.stop_reason if update.finish_reason == "stop" else None,
        "weight_version": update.weight_version,
        "token_versions": update.token_versions,
        "hidden_states": hidden_states,
        "routed_experts": _routed_experts(update),
        **_reply_fields(update),
    }


def _reply_fields(update: RequestUpdate) -> dict[str, Any]:
    """A sample's updates must come here in order, and once each."""
    state, is_last = update.state, update.finish_reason is not None
    if state.reply is None:
        return {}
    transcript = state.transcript if is_last else None
    stop_token = transcript.spelling(state.stop_token) if transcript else ""
    return state.reply.push(update.marked_text, is_last=is_last, stop_token=stop_token)._asdict()


def _prompt_fields(state: RequestState) -> dict[str, Any]:
    request, fields = state.request, dict(_NO_PROMPT_FIELDS)
    if (log := state.prompt_logprobs) is not None:
        fields["prompt_logprobs"] = log.chosen()
        fields["prompt_top_logprobs"] = log.alternatives(request.targets(0, len(log)))
    if request.params.prompt_hidden_states:
        fields["prompt_hidden_states"] = _hidden_states(state, 0, len(request.prompt))
    return fields


def _hidden_states(state: RequestState, start: int, end: int) -> HiddenStates:
    log, layers = state.row_logs["hidden_states"], state.hidden_layers
    rows = log.rows[start - log.first : end - log.first]
    return dict(zip(layers, np.hsplit(rows, len(layers)), strict=True))


def _routed_experts(update: RequestUpdate) -> np.ndarray | None:
    """At the positions that drew the update's tokens. A first update has the prompt's too."""
    if (log := update.state.seq.routed_experts) is None:
        return None
    drew_first = len(update.state.request.prompt) - 1 + update.start - log.first
    end = max(drew_first + len(update.token_ids), 0)
    return log.rows[drew_first if update.start else 0 : end].copy()
