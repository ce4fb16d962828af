"""A caller's programs and the steps never overlap, or their collectives could be paired wrongly.

With one CPU device in each process, nothing else orders them. Here process 1 is slow at whichever
comes first, so its second would otherwise begin too soon.
"""

import threading
import time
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
LAG_SECONDS = 0.2


class SlowGather:
    """A collective that process 1 comes to late. Calling it does not wait."""

    def __init__(self):
        self._gather = jax.jit(
            jax.shard_map(
                self._on_each_device,
                mesh=Mesh(np.array(jax.devices()), ("all",)),
                in_specs=PartitionSpec(),
                out_specs=PartitionSpec(),
                check_vma=False,
            )
        )
        self._gather(np.eye(64, dtype=np.float32)).block_until_ready()
        self.results, self.has_started = [], threading.Event()

    def __call__(self):
        self.results.append(self._gather(np.eye(64, dtype=np.float32)))
        self.has_started.set()

    @property
    def is_over(self):
        return all(result.is_ready() for result in self.results)

    @staticmethod
    def _on_each_device(x):
        def lag(x):
            time.sleep(LAG_SECONDS * jax.process_index())
            return x

        # The product is too large for XLA to run the program in the calling thread.
        return jax.lax.all_gather(jax.pure_callback(lag, x, x @ x), "all")


def after_each_step(function):
    """On the step's thread, as a prompt's scores are computed."""
    start = Runner._start_pass
    return patch.object(Runner, "_start_pass", lambda *x: (start(*x), function()))


def steps_before_a_pause(llm, slow, tokens):
    with after_each_step(slow):
        finished = SimpleQueue()
        llm.submit(PROMPT, SamplingParams(0, 100), finished.put)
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
