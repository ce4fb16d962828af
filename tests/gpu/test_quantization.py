import numpy as np
import pytest

from jaxmind import Engine, TurbomindEngineConfig
from tests.support.checkpoints import GPU_SHAPE, random_prompts
from tests.support.quantized import awq, gptq, pack_checkpoint
from tests.support.turbomind import run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("backend", "bits", "pack", "shuffled"),
    [("hopper", 8, awq, False), ("portable", 8, gptq, True)],
)
def test_int4_logits_in_bfloat16(tiny, tmp_path, backend, bits, pack, shuffled):
    if backend == "portable":
        pytest.importorskip("jax_triton")
    reference = pack_checkpoint(tiny("qwen3", **GPU_SHAPE), tmp_path, pack, 128, shuffled=shuffled)
    sizes = {"max_batch_size": 1, "max_prefill_token_num": 263, "cache_max_entry_count": 16}
    config = TurbomindEngineConfig(quant_policy=bits, **sizes)
    with Engine(tmp_path, config, kernel_backend=backend, enforce_eager=True) as engine:
        [prompt] = random_prompts(274)  # A long chunk, and then a short one.
        output = run(engine, prompt, 3, output_logits="all")
        decoded = run(engine, prompt, 9).tokens
    expected = reference.logits(output.tokens[:-1])
    error = np.linalg.norm(output.tensors["logits"].astype(float) - expected, axis=1)
    assert (error < 0.05 * np.linalg.norm(expected, axis=1)).all()
    logits = reference.logits(decoded[:-1])[273:]
    assert (logits.max(axis=1) - logits[range(9), decoded[274:]]).max() < 0.15
