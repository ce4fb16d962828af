"""A caller's programs and the steps never overlap, or their collectives could be paired wrongly.

With one CPU device in each process, nothing else orders them. Here process 1 is slow at whichever
comes first, so its second would otherwise begin too soon.
"""

import threading
from queue import SimpleQueue
from unittest.mock import patch

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.runner import Runner
from tests.support.checkpoints import SMALL, random_prompts
from tests.support.processes import results_of

pytestmark = pytest.mark.integration

[PROMPT] = random_prompts(9)
MATRIX = np.eye(256, dtype=np.float32)


def late_gather(x):
    """A sleep would need a callback, and programs with those run in the calling thread."""
    turns = 1000 * jax.lax.axis_index("all")
    return jax.lax.all_gather(jax.lax.fori_loop(0, turns, lambda _, x: x @ x, x), "all")


class SlowGather:
    """A collective that process 1 comes to late. Calling it does not wait."""

    def __init__(self):
        mesh, whole = Mesh(np.array(jax.devices()), ("all",)), PartitionSpec()
        self._gather = jax.jit(
            jax.shard_map(late_gather, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        )
        self._gather(MATRIX).block_until_ready()
        self._results, self.has_started = [], threading.Event()

    def __call__(self):
        self._results.append(self._gather(MATRIX))
        self.has_started.set()

    @property
    def is_over(self):
        return all(result.is_ready() for result in self._results)


def after_each_step(function):
    """On the step's thread, as a prompt's scores are computed."""
    start = Runner._start_pass
    return patch.object(Runner, "_start_pass", lambda *x: (start(*x), function()))


def steps_before_a_pause(llm, slow, tokens):
    with after_each_step(slow):
        llm.submit(PROMPT, SamplingParams(0, 100), lambda _: None)
        slow.has_started.wait()
        with llm._client.paused():
            is_over = slow.is_over
        llm.abort_all()
    return is_over


def steps_before_the_last_finish(llm, slow, tokens):
    """The stop is seen a step late."""
    with after_each_step(slow):
        llm.generate([PROMPT], SamplingParams(0, 9, stop_token_ids=tokens[1:2]), False)
        return slow.is_over


def own_program_before_a_request(llm, slow, tokens):
    seen = []
    with after_each_step(lambda: seen.append(slow.is_over)):
        slow()
        assert generate(llm) == tokens
    return all(seen)


def own_program_before_waking(llm, slow, tokens):
    seen, finished = [], SimpleQueue()
    llm.sleep(0)
    llm.submit(PROMPT, SamplingParams(0, len(tokens)), finished.put)
    with after_each_step(lambda: seen.append(slow.is_over)):
        slow()
        llm.wake()
        assert finished.get().token_ids == tokens
    return all(seen)


CASES = [
    steps_before_a_pause,
    steps_before_the_last_finish,
    own_program_before_a_request,
    own_program_before_waking,
]


def generate(llm):
    return llm.generate([PROMPT], SamplingParams(0, 4), False)[0].token_ids


def in_each_process(folder):
    with LLM(folder, tensor_parallel_size=2, **SMALL) as llm:
        tokens = generate(llm)  # A step that compiles has no other beside it.
        return {case.__name__: case(llm, SlowGather(), tokens) for case in CASES}


def test_one_threads_programs_end_before_anothers_begin(tiny, tmp_path):
    results = results_of(in_each_process, tmp_path, tiny().folder, devices=1)
    assert results == [{case.__name__: True for case in CASES}] * 2
