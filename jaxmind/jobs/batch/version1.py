"""Resumes a job of format version 1 under the defaults that it began with."""

import logging
from dataclasses import replace

from jaxmind.jobs.batch.spec import Job
from jaxmind.jobs.batch.state import JobState
from jaxmind.protocol.columns import SETTING_COLUMNS, find_columns

logger = logging.getLogger(__name__)

# How version 1 behaved, before these were settings.
_VERSION1_SETTINGS = {
    "generation_config": "none",
    "parse_special_tokens": True,
    "mix_prompt_into_seed": False,
}
# Version 1 applied these columns, and copied all others.
_APPLIED_COLUMNS = [
    *("temperature", "max_tokens", "ignore_eos", "n", "top_k", "top_p", "min_p", "seed", "stop"),
    *("stop_token_ids", "bad_words", "logit_bias", "min_tokens", "repetition_penalty"),
    *("frequency_penalty", "presence_penalty", "logprobs", "prompt_logprobs", "logprobs_mode"),
    *("response_format", "processor_args", "chat_template_kwargs"),
]
_COPIED_COLUMNS = [name for name in SETTING_COLUMNS if name not in _APPLIED_COLUMNS]


def migrate(job: Job, state: JobState) -> tuple[Job, JobState]:
    """Write version 1's defaults into the state, and into the job wherever it gives no value."""
    stored = state.fingerprint["settings"]
    limits = {"max_model_len": stored.get("max_model_len", 4096)}
    max_tokens = stored.get("max_tokens", 64)
    logger.warning(
        "This job keeps the defaults of the release that began it: max_tokens=%s, no "
        "generation_config.json, and columns such as system and tools only copied. "
        "Other fixes apply to its remaining rows. For today's defaults, choose another output",
        max_tokens,
    )
    data, used = job.reading.data_columns, job.reading.setting_columns
    job = replace(
        job,
        settings=_VERSION1_SETTINGS | limits | dict(job.settings),
        sampling=({} if max_tokens == "unset" else {"max_tokens": max_tokens}) | dict(job.sampling),
        reading=replace(
            job.reading,
            data_columns=_without(_COPIED_COLUMNS, used) + data,
            setting_columns=_without(_APPLIED_COLUMNS, data) + used,
        ),
    )
    columns = {"data_columns": _COPIED_COLUMNS, "setting_columns": _APPLIED_COLUMNS}
    fingerprint = state.fingerprint | {
        "settings": _VERSION1_SETTINGS | stored,
        "input": columns | state.fingerprint["input"],
    }
    return job, replace(state, fingerprint=fingerprint)


def _without(fields: list[str], columns: list[str]) -> list[str]:
    named = find_columns(columns, tuple(fields))
    return [field for field in fields if field not in named]
