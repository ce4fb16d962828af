"""Drives a scheduler without a device."""

import sys

import numpy as np

from jaxmind import SamplingParams
from jaxmind.request import Request
from jaxmind.scheduling.sequence import Sequence
from jaxmind.scheduling.step import StepOutput

PARAMS = SamplingParams()


def sequence(prompt, output, *, rope_scale=1.0, stop_tokens=(), **request_fields):
    """With a `context_len`, it is scored from there on."""
    request = Request(list(prompt), PARAMS, **request_fields)
    scored = {"logprobs": request.context_len - 1} if request.context_len else {}
    return Sequence(
        request,
        len(request.prompt) + output,
        stop_tokens=frozenset(stop_tokens),
        adapter=request.adapter,
        rope_scale=rope_scale,
        missing_outputs=scored,
    )


def bursts_of(length):
    return ((sys.maxsize, length),)


def output_of(samples):
    """A step's output, from a list of tokens for each row."""
    tokens = np.zeros((len(samples), max(1, *map(len, samples))), np.int32)
    for row, own in zip(tokens, samples, strict=True):
        row[: len(own)] = own
    counts = np.array([len(own) for own in samples])
    return StepOutput(tokens, counts, np.zeros(len(samples), bool), 0)


def rows_of(scheduler, step):
    """Each row of the step that has just been scheduled, as (start, tokens, samples)."""
    ends = scheduler.running.num_reserved[step.slots] - np.maximum(step.max_samples - 1, 0)
    columns = ends - step.num_tokens, step.num_tokens, step.max_samples
    return list(zip(*(column.tolist() for column in columns), strict=True))


def advance(scheduler):
    """Runs one step, in which every sample is 7, and returns its rows."""
    if (step := scheduler.schedule()) is None:
        return []
    rows = rows_of(scheduler, step)
    scheduler.update(step, output_of([[7] * count for count in step.max_samples]), {})
    return rows
