"""Sampling from shards of the logits, against the sampler that has them whole."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxmind import LLM, SamplingParams
from jaxmind.layers.sharding import round_up
from jaxmind.sampling.blocks import BLOCK
from jaxmind.sampling.gumbel import FAILED
from jaxmind.sampling.settings import NO_LOGPROBS, RAW_LOGPROBS
from jaxmind.sampling.sharded import sample_sharded
from tests.sampling.test_sampler import draw, random_logits, settings
from tests.support.checkpoints import SMALL, random_prompts

ROWS, VOCAB = 64, 1100


@pytest.mark.parametrize("tp", [2, 8], ids=["several blocks each", "devices of only padding"])
def test_the_same_logits_give_the_same_tokens(tp):
    logits, row = random_logits(ROWS, VOCAB), np.arange(ROWS)
    logits[0, [700, 5]] = 50  # Greedy, with a tie between devices.
    logits[1, :900], logits[2], logits[3, 1000], logits[4, 200] = -np.inf, -np.inf, np.nan, np.inf
    logits[5, 1095] = 50  # The tokenizer cannot spell it, but it counts in a logprob.
    padded = np.pad(logits, ((0, 0), (0, round_up(VOCAB, tp * BLOCK) - VOCAB)), constant_values=99)
    whole = PartitionSpec()
    sharded = jax.shard_map(
        partial(sample_sharded, top=20, vocab=VOCAB, axis="tp"),
        mesh=Mesh(jax.devices()[:tp], "tp"),
        in_specs=(PartitionSpec(None, "tp"), whole, whole),
        out_specs=whole,
        check_vma=False,
    )
    sharded, temperature = jax.jit(sharded), np.resize([0, 0.7, 1, 5], ROWS)
    for mode in (NO_LOGPROBS, RAW_LOGPROBS):
        chosen = settings(ROWS, temperature=temperature, key_low=row, vocab=1090, logprobs=mode)
        tokens, logprobs = jax.device_get(sharded(padded, chosen, row + 3))
        expected, theirs = jax.device_get(draw(logits, chosen, row + 3))
        np.testing.assert_array_equal(tokens, expected)
        assert tokens[0] == 5 and np.flatnonzero(tokens == FAILED).tolist() == [2, 3, 4]
        sound = tokens != FAILED
        np.testing.assert_allclose(logprobs.chosen[sound], theirs.chosen[sound], atol=1e-5)
    assert set(tokens[sound] // BLOCK) == set(range(9))


@pytest.mark.integration
def test_a_seed_gives_one_devices_tokens_and_only_special_rows_gather(tiny):
    prompts, plain = random_prompts(20, 3), SamplingParams(0.9, 12, seed=3, logprobs=0)
    mixed = [plain, SamplingParams(0.9, 4, seed=3, top_p=0.6)]
    with (
        LLM(tiny().folder, **SMALL) as one,
        LLM(tiny().folder, tensor_parallel_size=2, **SMALL) as two,
    ):
        # The last call takes the slot that a special row has had.
        for params, gathers in ((plain, False), (mixed, True), (plain, False)):
            compiled = two._client.cores[0].runner.programs.compiled
            compiled.clear()
            ours, theirs = two.generate(prompts, params), one.generate(prompts, params)
            assert [x.token_ids for x in ours] == [x.token_ids for x in theirs]
            np.testing.assert_allclose(ours[0].logprobs, theirs[0].logprobs, atol=1e-4)
            sampling = [key for key in compiled if key.kind in ("sample", "decode")]
            assert any(key.sharded for key in sampling)
            assert any(not key.sharded for key in sampling) == gathers
