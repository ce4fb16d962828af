import numpy as np
import pytest

from jaxmind import Engine, TurbomindEngineConfig
from tests.support.checkpoints import GPU_SHAPE, random_prompts
from tests.support.quantized import awq, gptq, pack_checkpoint
from tests.support.turbomind import run

pytestmark = pytest.mark.gpu

# Every token takes every expert, so that rounding cannot change the router's choice.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}


@pytest.mark.parametrize(
    ("backend", "pack", "shuffled"), [("hopper", gptq, True), ("portable", awq, False)]
)
def test_int4_experts_logits_in_bfloat16(tiny, tmp_path, backend, pack, shuffled):
    if backend == "portable":
        pytest.importorskip("jax_triton")
    shape = GPU_SHAPE | EXPERTS | {"use_sliding_window": False}
    reference = pack_checkpoint(tiny("qwen3_moe", **shape), tmp_path, pack, 128, shuffled=shuffled)
    config = TurbomindEngineConfig(
        max_batch_size=1, max_prefill_token_num=128, cache_max_entry_count=16
    )
    with Engine(tmp_path, config, kernel_backend=backend, enforce_eager=True) as engine:
        [prompt] = random_prompts(135)  # A chunk in the largest tiles, and then one in small ones.
        output = run(engine, prompt, 3, output_logits="all")
    expected = reference.logits(output.tokens[:-1])
    error = np.linalg.norm(output.tensors["logits"].astype(float) - expected, axis=1)
    assert (error < 0.05 * np.linalg.norm(expected, axis=1)).all()
