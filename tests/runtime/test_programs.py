import json
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.config import EngineConfig
from jaxmind.runtime import devices
from jaxmind.runtime.buckets import Buckets
from jaxmind.runtime.programs import Key
from tests.support.checkpoints import (
    GEMMA3,
    GEMMA4_E,
    GLM4_MOE,
    MINISTRAL3,
    OLMO3,
    PHI3,
    QWEN2_MOE,
    QWEN3_MOE,
    SHAPE,
    SMALL,
    SMOLLM3,
    random_prompts,
    shipped_config,
)
from tests.support.compiles import assert_pool_stays_in_place, compilations
from tests.support.triton import lowering_for


@pytest.mark.parametrize(
    ("seqs", "tokens"), [(50, 4096), (1, 1), (512, 16384), (3000, 100), (1000, 70000)]
)
def test_buckets_cover_every_step(seqs, tokens):
    buckets = Buckets.covering(EngineConfig(max_num_seqs=seqs, max_num_batched_tokens=tokens))
    rows = min(seqs, tokens)
    for ladder, limit in (
        (buckets.tokens, tokens),
        (buckets.sample_rows, rows),
        (buckets.decode_rows, rows),
    ):
        assert all(needed <= ladder.fit(needed) <= limit for needed in range(1, limit + 1))
        assert len(set(ladder.sizes)) == len(ladder.sizes) < 20


@pytest.mark.fused
@pytest.mark.parametrize(
    ("dtype", "tp"),
    [
        ("float32", 2),
        pytest.param("bfloat16", 1, marks=[pytest.mark.all_buckets, pytest.mark.integration]),
    ],
)
def test_after_warm_up_nothing_compiles_and_the_pool_is_never_copied(tiny, dtype, tp):
    settings = SMALL | {"num_kvcache_blocks": 4096, "max_num_seqs": 3, "decode_burst": 2}
    llm = LLM(tiny().folder, dtype=dtype, tensor_parallel_size=tp, **settings)
    runner = llm._client.cores[0].runner
    runner.warm_up()
    # Warm-up is nothing but padding, which may write to page 0 alone.
    assert not any(np.asarray(cache)[16:].any() for cache in runner.caches)
    assert not any(np.asarray(table).any() for table in jax.tree.leaves(runner.state))

    count = llm.metrics().compilations
    special = SamplingParams(max_tokens=6, n=2, top_k=4, top_p=0.5, presence_penalty=1, logprobs=20)
    with compilations() as seen:
        llm.generate(random_prompts(1, 40, 17, 5), [SamplingParams(0), special] * 2)
        llm.generate(random_prompts(3), special)
    assert not seen
    assert llm.metrics().compilations == count
    assert_pool_stays_in_place(llm)
    with compilations() as seen:
        llm.generate([[1, 2]], SamplingParams(prompt_logprobs=0))
    assert len(seen) == llm.metrics().compilations - count == 2  # gather and score


def test_the_callers_jax_settings_change_nothing(tiny, empty_store):
    prompts, params = (
        random_prompts(20, 3),
        SamplingParams(0, 6, repetition_penalty=1.2, logprobs=1),
    )
    with (
        jax.set_mesh(jax.make_mesh((2, 4), ("data", "model"))),
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.threefry_partitionable(False),
    ):
        llm = LLM(tiny().folder, **SMALL)
        inside = llm.generate(prompts, params)
        drawn = llm.generate(prompts, SamplingParams(seed=0))
    with compilations() as seen:
        outside = llm.generate(prompts, params)
    assert not seen
    assert drawn == LLM(tiny().folder, **SMALL).generate(prompts, SamplingParams(seed=0))
    for outputs in (inside, outside):
        expected = [tiny().greedy(prompt, 6, repetition_penalty=1.2) for prompt in prompts]
        assert [output.token_ids for output in outputs] == expected


def test_a_cpu_pool_is_modest(tiny):
    llm = LLM(tiny().folder, max_num_seqs=3)
    assert llm.metrics().total_blocks == 3
    assert llm.metrics()["kernel_backend"] == "xla"


def test_weights_and_pool_go_straight_into_their_shards(tiny, monkeypatch):
    monkeypatch.setattr(jax, "transfer_guard", nullcontext)  # Or the engine would lift the guard.
    with jax.transfer_guard_device_to_device("disallow"):
        llm = LLM(tiny().folder, tensor_parallel_size=4, **SMALL)
    assert len(llm._client.cores[0].runner.caches[0].devices()) == 4


def test_the_users_xla_flags_are_left_alone(tiny):
    """In a new process, since they matter only on import and while JAX starts."""
    program = f"""
import os
settings = lambda: {{name: value for name, value in os.environ.items() if "XLA" in name}}
before = settings()
import jax, jaxmind
jaxmind.LLM({str(tiny().folder)!r}, enforce_eager=True, **{SMALL})
assert settings() == before and jax.device_count() == 3
"""
    flags = "--xla_backend_optimization_level=0 --xla_force_host_platform_device_count=3"
    # What this process has imported may have changed its own environment already.
    environment = {name: value for name, value in os.environ.items() if "XLA" not in name}
    subprocess.run(
        [sys.executable, "-c", program], env=environment | {"XLA_FLAGS": flags}, check=True
    )


def test_too_few_devices(tiny, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:2])
    with pytest.raises(ValueError, match="needs 4 devices, and JAX sees 2"):
        LLM(tiny().folder, tensor_parallel_size=4)


@pytest.mark.parametrize(("own", "during"), [(None, "0.8"), ("0.3", "0.3")])
def test_the_memory_fraction_is_set_only_while_jax_starts(monkeypatch, own, during):
    variable, seen = "XLA_CLIENT_MEM_FRACTION", [None]
    monkeypatch.setattr(os, "environ", {variable: own} if own else {})
    monkeypatch.setattr(devices, "_started_with", None)
    monkeypatch.setattr(devices, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(jax, "devices", lambda: seen.append(os.environ[variable]))
    devices.start_backend(0.8)
    assert (seen[-1], os.environ.get(variable)) == (during, own)
    assert devices.allocator_fraction("gpu") == float(own or during)


def test_a_default_share_that_may_grow_counts_as_what_is_reserved(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(devices, "_started_with", None)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    assert devices.allocator_bytes({"bytes_limit": 80, "pool_bytes": 60}, "gpu") == 60
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    assert devices.allocator_bytes({"bytes_limit": 60, "pool_bytes": 2}, "gpu") == 60


def test_a_containers_memory_limit_counts(tiny, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("1000\n")
    monkeypatch.setattr("jaxmind.runtime.memory._CONTAINER_LIMIT", tmp_path / "memory.max")
    with pytest.raises(MemoryError, match="use a smaller model"):
        LLM(tiny().folder)


def test_a_step_without_memory_says_what_to_lower(tiny, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    llm = LLM(tiny().folder, **SMALL)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="lower max_num_batched"):
        patch.setattr(llm._client.cores[0].runner, "execute", exhausted)
        llm.generate([[1]])
    assert llm.generate([[1]], SamplingParams(0, 1))[0].token_ids == tiny().greedy([1], 1)


def as_if_on_a_gpu(folder, monkeypatch, shape, **settings):
    monkeypatch.setattr(devices, "obstacle", lambda *_: None)
    monkeypatch.setattr("jaxmind.layers.sharding.Placement.platform", "gpu")
    monkeypatch.setattr("jaxmind.runtime.memory.count_blocks", lambda *_: 4)
    monkeypatch.setattr("jaxmind.engine.startup.foresee_workspace", lambda *_: None)
    shape = SHAPE | {"model_type": "qwen3", "head_dim": 128} | shape
    (folder / "config.json").write_text(json.dumps(shape))
    llm = LLM(folder, load_format="dummy", dtype="bfloat16", enforce_eager=True, **settings)
    return llm._client.cores[0].runner


@pytest.mark.mosaic
@pytest.mark.parametrize("tp", [1, 8])
def test_whole_steps_lower_for_cuda(tmp_path, monkeypatch, tp):
    settings = {"tensor_parallel_size": tp, "use_logn_attn": tp > 1}
    settings |= {"speculative_config": {"method": "suffix"}}
    runner = as_if_on_a_gpu(tmp_path, monkeypatch, {"num_attention_heads": 14}, **settings)
    assert runner.caches[0].dtype == jnp.bfloat16
    for key in (
        Key("decode", 1),
        Key("decode", 256, shares=True),
        Key("speculate", 1 if tp == 1 else 8, sharded=tp > 1),
        Key("forward", 16),
        Key("forward", 16384, shares=True),
        Key("embedded_forward", 16),
        Key("sample", 32),
        Key("logits", 16),
    ):
        text = runner.programs.lower(key, "cuda").as_text()
        assert f"mhlo.num_partitions = {tp}" in text
        jax.jit(jnp.sin).lower(1.0).compile(runner.programs._options(key))  # XLA knows the names.
        assert ("mosaic_gpu" in text) == (key.kind not in ("sample", "logits"))


@pytest.mark.mosaic
@pytest.mark.parametrize(
    "family",
    [QWEN2_MOE, GEMMA3, PHI3, SMOLLM3, OLMO3, MINISTRAL3, GLM4_MOE],
    ids=lambda family: family[0],
)
def test_other_families_lower_for_cuda(tmp_path, monkeypatch, family):
    shape = {"model_type": family[0], "hidden_size": 128} | family[1]
    for tp, key in ((1, Key("decode", 1)), (2, Key("forward", 512))):
        runner = as_if_on_a_gpu(tmp_path, monkeypatch, shape, tensor_parallel_size=tp)
        assert not runner.model.layers_without_kernels()
        assert "mosaic_gpu" in runner.programs.lower(key, "cuda").as_text()


@pytest.mark.mosaic
@pytest.mark.parametrize(("tp", "key"), [(1, Key("decode", 1)), (8, Key("forward", 512))], ids=str)
def test_latent_attention_lowers_for_cuda(tmp_path, monkeypatch, tp, key):
    """GLM-4.7-Flash's mixer, in a model that is narrow elsewhere."""
    shape = {"model_type": "glm4_moe_lite", "num_attention_heads": 20, "hidden_size": 128}
    shape |= {"num_hidden_layers": 1}
    runner = as_if_on_a_gpu(tmp_path, monkeypatch, shape, tensor_parallel_size=tp)
    assert not runner.model.layers_without_kernels()
    lines = runner.programs.lower(key, "cuda").as_text().splitlines()
    on_the_cache = [line for line in lines if "@mosaic_gpu" in line and "x1x576xbf16>" in line]
    assert len(on_the_cache) == (2 if key.size == 1 else 1)


def narrow_9b():
    """The 9B's mixers, in a model that is narrow elsewhere."""
    shape = shipped_config("9b")["text_config"]
    shape |= {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 512}
    return shape | {"hidden_size": 256, "intermediate_size": 256}


@pytest.mark.mosaic
def test_an_mtp_head_adds_only_the_writing_of_its_kv_to_a_plain_step(tmp_path, monkeypatch):
    start = partial(as_if_on_a_gpu, tmp_path, monkeypatch, narrow_9b(), kv_cache_memory_bytes=2**24)
    plain, drafting = start().programs, start(speculative_config={"method": "mtp"}).programs
    for key in (Key("decode", 4), Key("forward", 512)):
        before, after = (programs.lower(key, "cuda").as_text() for programs in (plain, drafting))
        # The head's first matrix, its projection to Q, K and V, and `prepare_qkv`.
        added = [after.count(op) - before.count(op) for op in ("dot_general", "@mosaic_gpu")]
        assert sum(added) == 3
    assert "@mosaic_gpu" in drafting.lower(Key("speculate", 1), "cuda").as_text()


@pytest.mark.mosaic
@pytest.mark.parametrize(("tp", "settings"), [(1, {}), (2, {"quantization": "fp8"})])
def test_qwen3_5s_heads_lower_for_cuda(tmp_path, monkeypatch, tp, settings):
    settings = settings | {"tensor_parallel_size": tp, "kv_cache_memory_bytes": 2**24}
    settings["speculative_config"] = {"method": "suffix"}
    runner = as_if_on_a_gpu(tmp_path, monkeypatch, narrow_9b(), **settings)
    assert not runner.model.layers_without_kernels()
    for key in (Key("decode", 1), Key("forward", 512), Key("speculate", 4)):
        lines = runner.programs.lower(key, "cuda").as_text().splitlines()
        states = f"x{32 // tp}x128x128xf32>"
        assert any("@mosaic_gpu" in line and states in line for line in lines)


@pytest.mark.mosaic
@pytest.mark.parametrize(("weights", "tp"), [("dense", 1), ("fp8", 1), ("fp8", 2), ("int4", 2)])
def test_steps_with_adapters_lower_for_cuda(tmp_path, monkeypatch, weights, tp):
    shape = {"hidden_size": 256, "intermediate_size": 512}
    settings = {"tensor_parallel_size": tp, "enable_lora": True, "max_loras": 2}
    if weights == "int4":
        shape["quantization_config"] = {"quant_method": "gptq", "group_size": 64}
    elif weights == "fp8":
        settings["quantization"] = "fp8"
    runner = as_if_on_a_gpu(tmp_path, monkeypatch, shape, **settings)
    assert not runner.model.layers_without_kernels()
    for key in (Key("decode_forward", 1), Key("forward", 512)):
        assert "mosaic_gpu" in runner.programs.lower(key, "cuda").as_text()


@pytest.mark.fused
@pytest.mark.integration
@pytest.mark.parametrize("family", [GEMMA3, GEMMA4_E], ids=["one shape", "two shapes"])
def test_a_pool_that_layers_share_is_never_copied(tiny, family):
    settings = SMALL | {"num_kvcache_blocks": 4096, "decode_burst": 2}
    llm = LLM(tiny(family[0], **family[1]).folder, **settings)
    llm.generate([[1, 2]], SamplingParams(max_tokens=3, n=2))
    assert_pool_stays_in_place(llm)


@pytest.mark.mosaic
@pytest.mark.parametrize(("backend", "bits"), [("hopper", 8), ("portable", 4)])
def test_quantized_steps_lower_for_cuda(tmp_path, monkeypatch, backend, bits):
    pytest.importorskip("jax_triton")
    declared = {"quant_method": "gptq", "group_size": 64, "desc_act": True}
    shape = {"hidden_size": 128, "intermediate_size": 384, "quantization_config": declared}
    settings = {"tensor_parallel_size": 2, "kernel_backend": backend, "quant_policy": bits}
    runner = as_if_on_a_gpu(tmp_path, monkeypatch, shape, **settings)
    with lowering_for("H100"):
        for key, in_kernel in (
            (Key("decode", 4), True),
            (Key("forward", 512), backend == "hopper"),
        ):
            text = runner.programs.lower(key, "cuda").as_text()
            assert (
                text.count({"hopper": "@mosaic_gpu", "portable": "@triton"}[backend])
                == 1 + 4 * in_kernel
            )


@pytest.mark.mosaic
@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_int4_experts_lower_for_cuda(tmp_path, monkeypatch, backend):
    pytest.importorskip("jax_triton")
    declared = {"quant_method": "gptq", "group_size": 64, "desc_act": True}
    shape = QWEN3_MOE[1] | {"model_type": "qwen3_moe", "quantization_config": declared}
    shape |= {"hidden_size": 128, "moe_intermediate_size": 384}
    settings = {"tensor_parallel_size": 2, "kernel_backend": backend}
    runner = as_if_on_a_gpu(tmp_path, monkeypatch, shape, **settings)
    assert not runner.model.layers_without_kernels()
    with lowering_for("H100"):
        for key in (Key("decode", 1), Key("forward", 256)):
            text = runner.programs.lower(key, "cuda").as_text()
            # Attention and four matmuls. On Hopper, routing has kernels too.
            assert text.count({"hopper": "@mosaic_gpu", "portable": "@triton"}[backend]) >= 5


@pytest.mark.mosaic
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 1), reason="one KV head takes a kernel fewer")
@pytest.mark.parametrize(("tp", "blocks"), [(1, None), (2, [128, 128])])
def test_fp8_steps_lower_for_cuda(tmp_path, monkeypatch, tp, blocks):
    declared = {"quant_method": "fp8", "weight_block_size": blocks}
    shape = {"hidden_size": 256, "intermediate_size": 384, "quantization_config": declared}
    runner = as_if_on_a_gpu(tmp_path, monkeypatch, shape, tensor_parallel_size=tp)
    assert not runner.model.layers_without_kernels()
    # Only the output projection has enough inputs for `matvec`, which saves a launch.
    for key, matvecs in ((Key("decode", 1), int(tp == 1)), (Key("forward", 512), 0)):
        text = runner.programs.lower(key, "cuda").as_text()
        assert ("quantized_matvec" in text) == bool(matvecs)
        # Attention has two, as does each other matmul.
        assert text.count("@mosaic_gpu") == 2 + 2 * 4 - matvecs
