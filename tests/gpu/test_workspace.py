import jax
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind._package import CONFIGS
from jaxmind.sampling.logprobs import softmax_of
from tests.support.checkpoints import random_prompts

pytestmark = pytest.mark.gpu

GIB = 2**30


def test_the_largest_steps_fit_beside_a_pool_that_takes_all_the_rest():
    """Two full steps in flight, with logprobs and hidden states. The first fills the sampler."""
    outputs = {"logprobs": 3, "prompt_logprobs": 3, "prompt_hidden_states": True}
    params = SamplingParams(0.6, 1, top_p=0.9, repetition_penalty=1.1, **outputs)
    settings = {"load_format": "dummy", "enforce_eager": True, "hidden_layers": [9]}
    with LLM(CONFIGS / "models" / "0.6b", gpu_memory_utilization=0.95, **settings) as llm:
        assert jax.devices()[0].memory_stats()["largest_free_block_bytes"] < 3 * GIB
        for prompt in random_prompts(*[32] * 448, *[2048] * 9):
            llm.add_request(prompt, params)
        finished = []
        while not llm.is_finished():
            finished += llm.step()[0]
    assert [len(tokens) for _, tokens in finished] == [1] * 457


def test_the_softmax_of_a_whole_vocabulary():
    logits = np.random.default_rng(0).normal(0, 3, (5, 151936)).astype(np.float32)
    logits[1] *= 1000
    logits[2, :150000], logits[3, [70, 150000]], logits[4, 9] = -np.inf, 99, np.nan
    softmax, sound = softmax_of(logits), logits[:4].astype(float)
    got = np.asarray(softmax.logprobs(logits))
    expected = sound - np.logaddexp.reduce(sound, axis=1, keepdims=True)
    np.testing.assert_allclose(got[:4], expected, rtol=1e-6, atol=1e-5)
    assert softmax.likeliest[:4].tolist() == sound.argmax(axis=1).tolist()
    assert np.isnan(got[4]).all()
