"""Each field's effect. Those of rope_scaling_factor and use_logn_attn are in test_long_context,
that of model_format in test_int4, and that of quant_policy in test_quantized_kv."""

import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jaxmind import Engine, SessionParam, Status, TurbomindEngineConfig
from jaxmind.runtime.devices import choose_dtype
from tests.support.checkpoints import random_prompts
from tests.support.turbomind import (
    PATIENCE,
    later,
    run,
    runner,
    send,
    small,
    start,
    status,
    steps_of,
)

pytestmark = pytest.mark.cpu_defaults

[PROMPT] = random_prompts(41, seed=6)
PAGE_BYTES = 2 * 2 * 2 * 16 * 16 * 4  # Layers, KV heads, K and V, tokens, head size, float32.


def schedule(folder, prompts, count=1, **changes):
    """The steps that prompts take when they are all there from the start."""
    engine = Engine(folder, small(**changes))
    with steps_of(engine) as steps:
        outputs = [send(engine, prompt, count)[1] for prompt in prompts]
        with engine:
            assert all(output.wait(PATIENCE).status == Status.FINISH for output in outputs)
    return [[size for _, size in step] for step in steps]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "int8"}, "dtype='int8'"),
        ({"model_format": "nvfp4"}, "model_format='nvfp4'"),
        ({"tp": 0}, "tp=0"),
        ({"dp": 0}, "dp=0"),
        ({"session_len": 0}, "session_len=0"),
        ({"max_batch_size": 0}, "max_batch_size=0"),
        ({"cache_max_entry_count": 0}, "cache_max_entry_count=0"),
        ({"cache_block_seq_len": 24}, "cache_block_seq_len=24.*multiple of 16"),
        ({"enable_prefix_caching": "yes"}, "enable_prefix_caching='yes'"),
        ({"quant_policy": 2}, "0, 4, 8"),
        ({"rope_scaling_factor": -1}, "rope_scaling_factor=-1"),
        ({"use_logn_attn": None}, "use_logn_attn=None"),
        ({"download_dir": 1}, "download_dir=1"),
        ({"revision": 1}, "revision=1"),
        ({"max_prefill_token_num": -1}, "max_prefill_token_num=-1"),
        ({"num_tokens_per_iter": -1}, "num_tokens_per_iter=-1"),
        ({"max_prefill_iters": 0}, "max_prefill_iters=0"),
        ({"async_": 2}, "async_=2"),
        ({"devices": [0], "tp": 2}, "2 different indexes, tp x dp"),
        ({"cp": 2}, "cp=2 is not supported"),
        ({"nnodes": 2}, "nnodes=2 is not supported"),
        ({"max_model_len": 5}, "did you mean 'session_len'"),
        ({"tp": 0}, "tp=0 is invalid"),
        ({"ep": 2}, "enable_expert_parallel=True"),
        ({"session_length": 5}, "did you mean 'session_len'"),
    ],
)
def test_bad_values(fields, message):
    with pytest.raises(ValueError, match=message):
        TurbomindEngineConfig(**fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_format": "awq"}, "said to be awq, and no layer of it is"),
        ({"tp": 4, "dp": 4}, "tp=4 with dp=4 needs 16 devices"),
        ({"cache_max_entry_count": 10**9}, "no room for cache_max_entry_count=1000000000"),
    ],
)
def test_what_cannot_run_is_refused_under_its_own_name(tiny, fields, message):
    with pytest.raises(ValueError, match=message):
        Engine(tiny().folder, small(**fields))


def test_the_defaults(tiny):
    engine = Engine(tiny().folder)
    assert (engine.config.session_len, engine.config.max_batch_size) == (256, 128)
    assert runner(engine).programs.buckets.tokens.sizes[-1] == 8192 + 128
    assert sum(cache.nbytes for cache in runner(engine).caches) < 2**31
    for kind, size in (("NVIDIA A100-SXM4-80GB", 384), ("NVIDIA H200", 1024), ("NVIDIA L4", 128)):
        assert TurbomindEngineConfig().engine_config(kind, {}).max_num_seqs == size


def test_the_dtype_that_auto_means_on_a_gpu():
    gpu = SimpleNamespace(platform="gpu", compute_capability="9.0")
    for key in ("dtype", "torch_dtype"):
        chosen = [choose_dtype("auto", {key: x}, gpu) for x in ("float16", "bfloat16", "float32")]
        assert chosen == [jnp.float16, jnp.bfloat16, jnp.bfloat16]


def test_session_len(tiny, caplog):
    def limit(**fields):
        return Engine(tiny().folder, small(**fields)).config.session_len

    assert limit(session_len=None, hf_overrides={"seq_length": 100}) == 100
    assert limit(session_len=None, rope_scaling_factor=1.5) == 384
    assert limit(session_len=400, quant_policy=4) == 400
    assert "quant_policy=4 costs" in caplog.text
    assert limit(session_len=600) == 512
    assert "Capping session_len from 600 to 512" in caplog.text
    assert status(Engine(tiny().folder, small(session_len=40)), PROMPT) == Status.TOO_LONG


def test_cache_max_entry_count_and_cache_block_seq_len(tiny):
    def blocks(count, size=16, tp=1):
        config = small(cache_max_entry_count=count, cache_block_seq_len=size, tp=tp)
        engine = Engine(tiny().folder, config)
        return engine.get_schedule_metrics().total_blocks, engine.config.session_len

    assert [blocks(1.0), blocks(2.9), blocks(2, size=48)] == [(1, 16), (2, 32), (2, 96)]
    page_share = PAGE_BYTES / (os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    # One page of each share takes the writes of padding.
    assert blocks(page_share * 40.5)[0] == 39
    assert blocks(page_share * 40.5, tp=4)[0] == 19  # Four devices hold two KV heads twice.


def test_enable_prefix_caching(engine, caching_engine):
    run(engine, PROMPT, 10)
    assert run(engine, PROMPT).metrics.cached_tokens == 0
    tokens = run(caching_engine, PROMPT, 10).tokens
    assert run(caching_engine, tokens).metrics.cached_tokens == 48


def test_max_batch_size_and_max_prefill_token_num(tiny):
    prompts = random_prompts(3, 3, 3, 3, 3, 3)
    assert max(map(len, schedule(tiny().folder, prompts, 4))) == 4
    limits = {"max_batch_size": 2, "max_prefill_token_num": 0, "num_tokens_per_iter": 99}
    assert schedule(tiny().folder, prompts[:3], **limits)[:3] == [[2], [1, 1], [2]]


@pytest.mark.parametrize(
    ("per_iter", "iters", "sizes"),
    [
        (0, 1, [12, 12, 12, 5]),  # max_prefill_token_num at a time.
        (4, 1, [16, 16, 9]),  # As fast as a forward pass allows.
        (4, 5, [9, 9, 9, 9, 5]),  # 1 + ceil(40 / 5).
        (14, 5, [14, 14, 13]),
    ],
)
def test_num_tokens_per_iter_and_max_prefill_iters(tiny, per_iter, iters, sizes):
    pace = {"num_tokens_per_iter": per_iter, "max_prefill_iters": iters}
    assert schedule(tiny().folder, [PROMPT], **pace) == [[size] for size in sizes]


def test_async_overlaps_steps_at_the_cost_of_a_surplus_one(tiny, engine):
    stop = {"stop_token_ids": tiny().greedy([1, 2], 1)}
    with start(tiny().folder, async_=0) as synchronous:
        for each, count in ((synchronous, 1), (engine, 2)):
            run(each, [1, 2], 5)  # A step that compiles is never overlapped.
            with steps_of(each) as steps:
                assert len(run(each, [1, 2], 5, **stop).tokens) == 3
            assert len(steps) == count


def test_dtype_and_enable_metrics(tiny):
    with start(tiny().folder, dtype="bfloat16", enable_metrics=False) as engine:
        output = run(engine, PROMPT[:5], 1, output_logits="all")
    logits = output.tensors["logits"]
    assert (logits.dtype, output.metrics) == (jnp.bfloat16, None)
    assert 1e-3 < abs(logits.astype(float) - tiny().logits(PROMPT[:5])).max() < 0.3


def test_tp_dp_and_devices(tiny):
    with start(tiny().folder, tp=2, dp=2, devices=[7, 5, 2, 0], max_prefill_token_num=11) as engine:
        held_on = [[d.id for d in runner(engine, i).placement.mesh.devices] for i in range(2)]
        assert held_on == [[7, 5], [2, 0]]
        assert runner(engine, 1).caches[0].devices() == {jax.devices()[2], jax.devices()[0]}
        assert runner(engine).programs.buckets.tokens.sizes[-1] == 16
        assert engine.get_schedule_metrics().total_blocks == 64
        histories = [run(engine, PROMPT[i:], 3, SessionParam(i)).tokens for i in range(2)]
        for i in (1, 1, 0):
            with steps_of(engine, 1 - i) as elsewhere:
                output = run(engine, [1], 3, later(i), output_logits="generation")
            assert not elsewhere and output.metrics.cached_tokens == len(histories[i]) - 1
            histories[i] += [1, *tiny().greedy([*histories[i], 1], 3)]
            assert output.tokens == histories[i]


def test_download_dir_and_revision(tiny, tmp_path, monkeypatch):
    """From a hub cache that holds two branches."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repo = tmp_path / "models--somebody--model"
    (repo / "refs").mkdir(parents=True)
    for branch, commit, context in (("main", "a" * 40, 100), ("longer", "b" * 40, 200)):
        (repo / "refs" / branch).write_text(commit)
        tiny().copy(repo / "snapshots" / commit, max_position_embeddings=context)
    for revision, context in ((None, 100), ("longer", 200)):
        config = small(session_len=None, download_dir=str(tmp_path), revision=revision)
        assert Engine("somebody/model", config).config.session_len == context
