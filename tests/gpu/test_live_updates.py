"""Updates under kept KV, and sleep without weights, with the kernels and CUDA graphs."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.runtime.devices import start_backend
from tests.api.test_live_weights import QUERY, trained
from tests.api.test_updates_in_flight import switching_logprobs
from tests.support.checkpoints import GPU_SHAPE, random_prompts
from tests.support.compiles import compilations

pytestmark = [pytest.mark.gpu, pytest.mark.warm_up]

SETTINGS = {"max_num_batched_tokens": 64, "max_num_seqs": 2, "num_kvcache_blocks": 16}


def test_kept_kv_and_freed_weights(tiny):
    start_backend(0.9)
    old = tiny("qwen3", **GPU_SHAPE)
    new, [prompt] = trained(old), random_prompts(150)
    first, second, params = old.params(), new.params(), SamplingParams(1, 80, logprobs=0, seed=0)
    with LLM.from_params(old.config, first, dtype="bfloat16", **SETTINGS) as llm:
        [before] = llm.generate([prompt], params)
        with pytest.raises(ValueError, match=f"NaN or infinity in {QUERY}"):
            llm.update_weights(second | {QUERY: second[QUERY].at[-1, -1].set(jnp.nan)})
        llm.reset_prefix_cache()
        with compilations() as seen:
            stream = llm.stream([prompt], params)
            deltas = [next(stream)]
            llm.update_weights(second, kv="keep")
            deltas += stream
            llm.sleep(level=2)
            llm.update_weights(first)
            llm.wake()
            [after] = llm.generate([prompt], params)
    assert not seen
    assert after.logprobs == before.logprobs

    tokens, versions, logprobs = (
        [x for delta in deltas for x in getattr(delta, name)]
        for name in ("token_ids", "token_versions", "logprobs")
    )
    drawn, is_new = (range(len(tokens)), tokens), np.array(versions) == 1
    kept = switching_logprobs([old, new], prompt, tokens, versions)[drawn]
    recomputed = new.logprobs(prompt + tokens[:-1])[len(prompt) - 1 :][drawn]
    assert 0 < is_new.sum() < len(tokens)
    assert np.abs(logprobs - kept).mean() < 0.2 * np.abs(logprobs - recomputed)[is_new].mean()
