import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.layers.sharding import TP, partition
from jaxmind.sampling import sampler
from tests.support.checkpoints import SMALL


def aligned_like(array):
    """JAX on a CPU reads such an array in place. Whether NumPy returns one is a matter of luck."""
    room = np.zeros(array.nbytes + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)


@pytest.mark.cpu_defaults
def test_a_device_that_lags_still_samples_under_its_own_steps_masks(
    talker, empty_store, monkeypatch
):
    def lag(logits, masks):
        turns = jax.lax.axis_index(TP) * 3_000_000
        waited = jax.lax.fori_loop(0, turns, lambda _, x: jnp.cos(x), logits.max())
        return jnp.where(jnp.isnan(waited), 0, masks)

    def sample(logits, settings, position, constrain, masks, *, original=sampler.sample, **options):
        masks = runner.placement.on_each_device(lag, partition(), partition())(logits, masks)
        return original(logits, settings, position, constrain, masks, **options)

    monkeypatch.setattr(sampler, "sample", sample)
    grammar = {"type": "regex_schema", "regex_schema": "[a-c][d-f][g-i][j-l][m-o][p-r]"}
    with LLM(talker, **SMALL, tensor_parallel_size=2) as llm:
        runner = llm._client.cores[0].runner
        runner._masks = aligned_like(runner._masks)
        [output] = llm.generate([[1, 2, 3]], SamplingParams(response_format=grammar))
        for shard in runner.state.history.addressable_shards:
            assert np.asarray(shard.data)[0, 3:9].tolist() == output.token_ids
