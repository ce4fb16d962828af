"""A sample runs in its replica's leader. Other processes keep a copy of its state, from updates."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np
import xxhash

from jaxmind.engine.cluster.wire import encode
from jaxmind.engine.input_processor import InputProcessor
from jaxmind.engine.logs import LogprobLog, RowLog
from jaxmind.engine.request_state import RequestState, RequestUpdate
from jaxmind.errors import RequestError
from jaxmind.request import Request
from jaxmind.sampling_params import SamplingParams
from jaxmind.scheduling.step import Finish

Record = dict[str, Any]
_digest = xxhash.xxh3_128_digest


def describe_requests(states: list[RequestState]) -> list[Record]:
    """Of whole requests, each with all its samples. An adapter is only named, by its key."""
    records: list[Record] = []
    for state in states:
        request, settings = state.request, state.seq.settings
        assert settings
        if state.sample == 0:
            own = {field.name: getattr(request, field.name) for field in fields(request)}
            own |= {"params": vars(request.params), "adapter": state.seq.adapter_key}
            records.append(own | {"noise": []})
        records[-1]["noise"].append((settings.key_high, settings.key_low))
    return records


def digests(states: list[RequestState]) -> dict[str, Any]:
    """To compare with another process's, by what a user would call them."""
    records = describe_requests(states)
    names = {"prompt": "prompts", "params": "sampling_params", "adapter": "lora_request"}
    return {"the number of samples": len(states)} | {
        names.get(key, "the requests' " + key): _digest(encode([each[key] for each in records]))
        for key in (records[0] if records else ())
    }


def rebuild_requests(records: list[Record], inputs: InputProcessor) -> Iterator[RequestState]:
    for record in records:
        noise, key = record.pop("noise"), record["adapter"]
        record["params"] = SamplingParams(**record["params"])
        record["adapter"] = inputs.adapters.by_key(key) if key else None
        for state, (high, low) in zip(inputs.process(Request(**record)), noise, strict=True):
            assert state.seq.settings
            state.seq.settings = state.seq.settings._replace(key_high=high, key_low=low)
            yield state


def export_update(update: RequestUpdate, rows_sent: dict[str, int]) -> Record:
    """The update, and what its state has gained. `rows_sent` is kept up to date."""
    state, error, new_rows = update.state, update.error, {}
    for kind, log in _row_logs(state).items():
        first = rows_sent.get(kind, 0)
        new_rows[kind] = log.rows[first:]
        rows_sent[kind] = first + len(new_rows[kind])
    prompt_logprobs = state.prompt_logprobs if update.start == 0 else None
    plain = {"state": None, "logprobs": _packed(update.logprobs), "error": None}
    return {
        "update": update._asdict() | plain,
        "error": error and (str(error), error.code),
        "stop_token": state.stop_token,
        "stop": state.transcript and state.transcript.stop,
        "admission": (state.seq.scheduled_at, state.seq.num_cached_tokens),
        "prompt_logprobs": _packed(prompt_logprobs),
        "rows": new_rows,
    }


def absorb_update(state: RequestState, record: Record) -> RequestUpdate:
    """Bring the copy of a state up to date."""
    update = RequestUpdate(**record["update"])
    error = record["error"] and RequestError(*record["error"])
    state.tokens += update.token_ids
    state.finish_reason, state.error = update.finish_reason, error
    state.stop_token = record["stop_token"]
    if state.transcript:
        state.transcript.stop = record["stop"]
    state.seq.scheduled_at, state.seq.num_cached_tokens = record["admission"]
    if record["prompt_logprobs"] is not None:
        state.prompt_logprobs = _unpacked(record["prompt_logprobs"])
    for kind, log in _row_logs(state).items():
        log.extend(record["rows"][kind])
    packed = record["update"]["logprobs"]
    logprobs = None if packed is None else _unpacked(packed)
    return update._replace(state=state, logprobs=logprobs, error=error)


def last_update(state: RequestState, finish: Finish, version: int) -> RequestUpdate:
    """For a copy whose original is out of reach."""
    state.finish_reason, state.error = finish
    top, length = state.request.params.logprobs, len(state.tokens)
    logprobs = None if top is None else LogprobLog(top)
    return RequestUpdate(state, length, [], [], version, "", "", length, logprobs, *finish)


def _row_logs(state: RequestState) -> dict[Any, RowLog]:
    experts: dict[Any, RowLog] = (
        {"experts": state.seq.routed_experts} if state.seq.routed_experts else {}
    )
    return {**state.row_logs, **experts}


def _packed(log: LogprobLog | None) -> np.ndarray | None:
    return None if log is None else log.packed()


def _unpacked(packed: np.ndarray) -> LogprobLog:
    log = LogprobLog(packed.shape[1] // 2)
    log.extend(packed)
    return log
