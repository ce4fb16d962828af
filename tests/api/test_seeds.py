"""Seeds in each form, and the streams that let separate calls form a group."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import GenerationConfig, SamplingParams
from jaxmind.config import EngineConfig
from tests.support.checkpoints import random_prompts

[PROMPT] = random_prompts(20)


def draws(llm, prompts=(PROMPT,), **fields):
    outputs = llm.generate(prompts, SamplingParams(1.5, 8, True, **fields))
    return [completion.token_ids for output in outputs for completion in output.samples]


def test_separate_calls_form_the_group_of_one_call(llm):
    group = draws(llm, seed=7, n=4)
    assert len(set(map(tuple, group))) == 4
    assert [draws(llm, seed=7, seed_stream=i)[0] for i in range(4)] == group
    assert draws(llm, seed=jax.random.key(7), seed_stream=1, n=3) == group[1:]
    assert draws(llm, [PROMPT] * 2, seed=7, seed_stream=2) == group[2:]


@pytest.mark.parametrize(
    ("record", "name"),
    [(SamplingParams, "seed"), (EngineConfig, "seed"), (GenerationConfig, "random_seed")],
)
def test_a_seed_may_be_a_key(record, name):
    def read(seed):
        with jax.transfer_guard("disallow_explicit"):
            value = getattr(record(**{name: seed}), name)
        assert type(value) is int
        return value

    raw = jax.random.PRNGKey(7)
    for seed in (jax.random.key(7), raw, np.asarray(raw), jnp.array(7), np.int64(7)):
        assert read(seed) == 7
    assert read(np.array([3, 5], np.uint32)) == 3 * 2**32 + 5
    for kind in ("threefry2x32", "rbg"):
        keys = jax.random.split(jax.random.key(7, impl=kind), 3)
        assert len({read(key) for key in keys}) == 3
        assert read(keys[1]) == read(jax.random.key_data(keys[1]))
    for bad in (jax.random.split(jax.random.key(7)), jnp.array([0, 7]), jnp.array(7.0), True, "7"):
        with pytest.raises(ValueError, match="use an integer, or one JAX key"):
            record(**{name: bad})
    with pytest.raises(ValueError, match=r"outside jax\.jit"):
        jax.jit(read)(raw)


@pytest.mark.parametrize("record", [SamplingParams, GenerationConfig])
def test_a_stream_needs_a_seed(record):
    with pytest.raises(ValueError, match=r"seed_stream needs a \w*seed"):
        record(seed_stream=1)
