import pytest

from jaxmind.jobs.bench import run_benchmarks, time_workload
from jaxmind.jobs.engines import BenchEngine, pipeline_arguments
from jaxmind.jobs.roofline import Ceilings, roofline_seconds
from jaxmind.jobs.workloads import KINDS, make_workload
from tests.support.checkpoints import shipped_spec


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
    openings = [tuple(prompt[:16]) for workload in workloads for prompt in workload.prompts]
    assert len(set(openings)) == len(openings)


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
