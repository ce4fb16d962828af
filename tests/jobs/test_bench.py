from collections import Counter
from dataclasses import replace

import pytest

from jaxmind._package import CONFIGS
from jaxmind.jobs.bench import run_benchmarks, time_workload
from jaxmind.jobs.engines import BenchEngine, pipeline_arguments
from jaxmind.jobs.roofline import Ceilings, roofline_seconds
from jaxmind.jobs.workloads import KINDS, Workload, make_workload, plan_engines
from jaxmind.layers.formats import own_config
from tests.support.checkpoints import shipped_config, shipped_spec


def test_mixed_is_nano_vllms_benchmark():
    mixed = make_workload("mixed")
    assert (sum(map(len, mixed.prompts)), mixed.tokens) == (142827, 133966)
    assert (len(mixed.prompts[0]), mixed.prompts[0][:3], mixed.output_lens[0]) == (
        964,
        [6311, 6890, 663],
        845,
    )


def test_no_workload_can_hit_the_pages_of_another_or_of_a_rehearsal():
    workloads = [make_workload(kind) for kind in KINDS]
    workloads += [workload.for_warm_up(full_length=True) for workload in workloads]
    openings = [{tuple(prompt[:16]) for prompt in workload.prompts} for workload in workloads]
    assert len(set.union(*openings)) == sum(map(len, openings))


@pytest.mark.parametrize(
    ("kind", "requests", "tokens_in", "shared", "counted"),
    [
        ("few", 8, 512, 0, 8 * 512),
        ("some", 32, 512, 0, 32 * 256),
        ("shared", 512, 3100, 511 * 3000, 512 * 128),
        ("score", 32, 2048, 0, 32 * 2048),
        ("long", 2, 32000, 0, 2 * 256),
    ],
)
def test_the_sizes_of_workloads(kind, requests, tokens_in, shared, counted):
    workload = make_workload(kind)
    assert list(map(len, workload.prompts)) == [tokens_in] * requests
    assert workload.tokens == counted
    assert 0 <= sum(workload.shared_lens()) - shared < 30  # A few first tokens match by chance.


def test_a_rollout_has_groups_with_a_long_tail():
    rollout = make_workload("rollout")
    assert Counter(Counter(map(tuple, rollout.prompts)).values()) == {16: 16}
    assert min(rollout.output_lens) >= 64 and 1500 < max(rollout.output_lens) <= 2048
    assert rollout.tokens / 256 == pytest.approx(464, rel=0.15)
    assert rollout.sampling["logprobs"] == 0


@pytest.mark.parametrize("kind", ["mixed", "rollout", "shared", "score", "long"])
def test_a_rehearsal_is_short_but_has_a_full_step_and_the_same_sharing(kind):
    workload = make_workload(kind)
    rehearsal = workload.for_warm_up(full_length=False)
    computed = sum(map(len, rehearsal.prompts)) - sum(rehearsal.shared_lens())
    assert 16000 <= computed <= 33000 and max(rehearsal.output_lens) <= 24
    assert [n > 16 for n in rehearsal.shared_lens()].count(True) == [
        n > 16 for n in workload.shared_lens()
    ].count(True)
    assert rehearsal.sampling == workload.sampling


def test_workloads_of_one_shape_share_an_engine():
    names = ["few-8b", "few-8b-fp8", "schema-8b", "long-8b"]
    dense, fp8, schema = plan_engines(names, {})
    assert (dense.names, dense.settings["max_model_len"]) == (["few-8b", "long-8b"], 32768)
    assert fp8.settings == {"load_format": "dummy", "quantization": "fp8"}
    assert dense.folder == fp8.folder == schema.folder
    assert schema.needs_tokenizer and not dense.needs_tokenizer
    [own] = plan_engines(["long", "schema"], {"max_model_len": 40000})
    assert (own.folder, own.settings) == (None, {"max_model_len": 40000})


@pytest.mark.parametrize("kind", ["filtered", "schema"])
def test_variants_keep_the_lengths_of_mixed(kind):
    variant, mixed = make_workload(kind), make_workload("mixed")
    assert variant.output_lens == mixed.output_lens
    assert list(map(len, variant.prompts)) == list(map(len, mixed.prompts))


def test_an_engine_that_stops_early_gets_no_figure():
    with pytest.raises(ValueError, match="511 tokens came out, not 512"):
        time_workload(
            BenchEngine(4096, lambda _: [511]), make_workload("single"), compiles_lazily=False
        )


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_seqs": 8, "kvcache_block_size": 32, "num_kvcache_blocks": 9},
        {"kvcache_memory_fraction": 0.5, "enable_prefix_caching": True, "async_scheduling": False},
        {"tensor_parallel_size": 2, "devices": (1, 0), "max_model_len": 99, "enforce_eager": True},
        {"num_tokens_per_iter": 64, "max_prefill_iters": 2, "allow_long_max_model_len": True},
        {"rope_scaling_factor": 2.0, "use_logn_attn": True, "quant_policy": 8, "dtype": "float16"},
    ],
)
def test_flags_reach_the_engine_through_a_pipeline(settings):
    backend_config, keywords = pipeline_arguments(settings)
    config = backend_config.engine_config("cpu", keywords)
    assert {name: getattr(config, name) for name in settings} == settings


def test_a_pipelines_token_budget_is_its_prefills():
    backend_config, _ = pipeline_arguments({"max_num_batched_tokens": 512})
    assert backend_config.max_prefill_token_num == 512


@pytest.mark.parametrize(
    "settings",
    [{"gpu_memory_utilization": 0.5}, {"kv_cache_memory_bytes": 9}, {"kvcache_memory_fraction": 1}],
)
def test_flags_that_a_pipeline_lacks_are_refused_at_once(settings):
    with pytest.raises(ValueError, match=f"for {next(iter(settings))}=.*--num-kvcache-blocks"):
        next(run_benchmarks(["single-8b"], None, settings, pipeline=True))


@pytest.mark.parametrize(
    ("kind", "shape", "rate"),
    [
        ("mixed", "0.6b", 26100),
        ("mixed", "8b", 9740),
        ("single", "0.6b", 2480),
        ("single", "8b", 201),
        ("single", "8b-int4", 610),
        ("prefill", "8b", 48600),
    ],
)
def test_rooflines_of_an_h100(kind, shape, rate):
    spec = shipped_spec(shape)
    workload = make_workload(kind)
    seconds = roofline_seconds(workload, spec, 2, Ceilings(3059e9, 705e12))
    assert workload.tokens / seconds == pytest.approx(rate, rel=0.005)


# Qwen3-8B, by hand.
LAYERS, HEAD = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288), 151936 * 4096
KV_BYTES, FLOPS_PER_KEY = 36 * 2 * 8 * 128 * 2, 36 * 4 * 32 * 128
ONLY_BYTES, ONLY_FLOPS = Ceilings(1, 1e30), Ceilings(1e30, 1)


def test_a_shared_prefix_is_computed_once_and_read_once_in_each_step():
    workload, spec = Workload([[1, 2, 3, 4], [1, 2, 3, 5, 6]], [2, 3]), shipped_spec("8b")
    # The first step reads 3 shared keys, 2 of one row and 3 of the other. The second has one row.
    read = 2 * 2 * (LAYERS + HEAD) + KV_BYTES * (3 + 2 + 3 + 7)
    assert roofline_seconds(workload, spec, 2, ONLY_BYTES) == pytest.approx(read, rel=1e-9)
    keys = (1 + 2 + 3 + 4 + 5) + 4 + (5 + 6 + 7)
    flops = 2 * LAYERS * (6 + 3) + 2 * HEAD * 3 + FLOPS_PER_KEY * keys
    assert roofline_seconds(workload, spec, 2, ONLY_FLOPS) == pytest.approx(flops, rel=1e-9)


def test_a_window_that_has_left_the_shared_prefix_gains_nothing():
    spec = shipped_spec("8b").with_mixers(window=3)
    workload = Workload([[1, 2, 3, 4]] * 2, [5, 5])
    read = 4 * 2 * (LAYERS + HEAD) + KV_BYTES * (4 * 3 + (1 + 2 + 3 + 3))
    assert roofline_seconds(workload, spec, 2, ONLY_BYTES) == pytest.approx(read, rel=1e-9)


def test_scoring_adds_the_head_for_every_token():
    score, spec = make_workload("score"), shipped_spec("8b")
    seconds = [
        roofline_seconds(w, spec, 2, ONLY_FLOPS) for w in (score, replace(score, sampling={}))
    ]
    assert seconds[0] - seconds[1] == pytest.approx(2 * HEAD * 65536)


def test_fp8_speeds_up_only_the_layers():
    spec = shipped_spec("8b", quantization_config=own_config("fp8", None))
    workload = Workload([[1]], [2])
    read, flops = LAYERS + 2 * HEAD + 2 * KV_BYTES, 2 * LAYERS + 2 * HEAD + 3 * FLOPS_PER_KEY
    assert roofline_seconds(workload, spec, 2, ONLY_BYTES) == pytest.approx(read, rel=1e-9)
    assert roofline_seconds(workload, spec, 2, Ceilings(1e30, 1, 2)) == pytest.approx(
        flops, rel=1e-9
    )


def test_recurrent_layers_move_each_rows_state_in_each_step():
    """Qwen3.5-9B, by hand."""
    delta_net = 4096 * (2 * 2048 + 3 * 4096 + 2 * 32) + 8192 * 4
    attention = 4096 * (3 * 4096 + 2 * 1024)
    layers, head = 24 * delta_net + 8 * attention + 32 * 3 * 4096 * 12288, 248320 * 4096
    assert layers + 2 * head == pytest.approx(8.95e9, rel=1e-3)
    state = 48 * 2**20 + 24 * 3 * 8192 * 2
    workload, spec = Workload([[1, 2, 3], [1, 2, 3]], [2, 2]), shipped_spec("9b")
    read = 2 * (layers + head) + 8 * 2 * 4 * 256 * 2 * (3 + 1 + 1) + 2 * 2 * state
    assert roofline_seconds(workload, spec, 2, ONLY_BYTES) == pytest.approx(read, rel=1e-9)
    per_token = 2 * layers + 24 * 6 * 32 * 128 * 128
    flops = per_token * (3 + 2) + 2 * head * 2 + 8 * 4 * 16 * 256 * (1 + 2 + 3 + 4 + 4)
    assert roofline_seconds(workload, spec, 2, ONLY_FLOPS) == pytest.approx(flops, rel=1e-9)


def assert_roofline(spec, read, flops):
    """Of a prompt of 2,000 tokens, and one decode step."""
    workload = Workload([[1] * 2000], [2])
    assert roofline_seconds(workload, spec, 2, ONLY_BYTES) == pytest.approx(read, rel=1e-9)
    assert roofline_seconds(workload, spec, 2, ONLY_FLOPS) == pytest.approx(flops, rel=1e-9)


def keys_seen(tokens, window=None):
    return sum(min(n, window or n) for n in range(1, tokens + 1))


def test_only_the_experts_of_gpt_oss_are_read_in_four_bits():
    others = 24 * 2880 * (2 * 4096 + 2 * 512 + 32)
    experts, head = 24 * 4 * 3 * 2880 * 2880, 201088 * 2880
    assert others + experts + head == pytest.approx(3.6e9, rel=0.01)  # As published.
    read = 2 * (others + head) + experts * 17 / 32 + 12 * 2 * 8 * 64 * 2 * (2001 + 128)
    attention = 12 * 4 * 64 * 64 * (keys_seen(2001) + keys_seen(2001, 128))
    flops = 2 * (others + experts) * 2001 + 2 * head + attention
    assert_roofline(shipped_spec("gpt-oss-20b"), read, flops)


def test_latent_attention_reads_only_its_latents():
    attention = 2048 * (768 + 576) + 20 * (256 * 768 + (192 + 256) * 512 + 256 * 2048)
    experts = 2048 * (64 + (4 + 1) * 3 * 1536)
    layers, head = 47 * attention + 46 * experts + 3 * 2048 * 10240, 154880 * 2048
    read = 2 * (layers + head) + 47 * 576 * 2 * 2001
    products = 47 * 2 * 20 * ((256 + 256) * keys_seen(2000) + (576 + 512) * 2001)
    assert_roofline(shipped_spec("glm-4.7-flash"), read, 2 * layers * 2001 + 2 * head + products)


def test_gemma_4s_two_kinds_of_layer():
    sliding, full = 2816 * 256 * (2 * 16 + 2 * 8), 2816 * 512 * (2 * 16 + 2)  # Without V.
    layers = 25 * sliding + 5 * full + 30 * 2816 * (128 + 3 * (2112 + 8 * 704))
    head = 262144 * 2816
    assert layers + head == pytest.approx(3.8e9, rel=0.01)  # As published.
    read = 2 * (layers + head) + 2 * 2 * (25 * 8 * 256 * 1024 + 5 * 2 * 512 * 2001)
    products = 4 * 16 * (25 * 256 * keys_seen(2001, 1024) + 5 * 512 * keys_seen(2001))
    flops = 2 * layers * 2001 + 2 * head + products
    assert_roofline(shipped_spec("gemma4-26b-a4b"), read, flops)

    # Five sliding layers and a global one lose K and V, but not their reads of the cache.
    spec = shipped_spec("gemma4-26b-a4b", num_kv_shared_layers=6, hidden_size_per_layer_input=256)
    change = 2816 * (30 * 3 * 256 - 5 * 2 * 8 * 256 - 2 * 512)
    assert_roofline(spec, read + 2 * change, flops + 2 * change * 2001)


@pytest.mark.parametrize("shape", sorted(path.name for path in (CONFIGS / "models").iterdir()))
def test_shapes_have_the_keys_that_vllm_needs(shape):
    """Without the first it would load a model that cannot generate."""
    config = shipped_config(shape)
    assert config["architectures"][0].endswith(("ForCausalLM", "ForConditionalGeneration"))
    quantization = config.get("quantization_config", {})
    assert quantization.get("quant_method") != "awq" or "zero_point" in quantization
