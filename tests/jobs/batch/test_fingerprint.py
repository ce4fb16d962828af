"""Stored jobs resume only if the same settings are still described the same way.

The expected descriptions are those that the release of format version 2 stored.
"""

import json

import pytest

from jaxmind.checkpoint.source import Source
from jaxmind.config import EngineConfig
from jaxmind.jobs.batch.fingerprint import describe_model, describe_settings

STORED_DEFAULTS = {
    "max_model_len": 4096,
    "dtype": "auto",
    "model_format": None,
    "trust_remote_code": False,
    "allow_long_max_model_len": False,
    "rope_scaling_factor": 0.0,
    "use_logn_attn": False,
    "hf_overrides": None,
    "quant_policy": 0,
    "generation_config": "auto",
    "parse_special_tokens": False,
    "mix_prompt_into_seed": True,
    "temperature": 1.0,
    "max_tokens": 64,
    "ignore_eos": False,
    "n": 1,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "seed": None,
    "stop": [],
    "stop_token_ids": [],
    "bad_words": [],
    "logit_bias": None,
    "min_tokens": 0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "logprobs": None,
    "prompt_logprobs": None,
    "logprobs_mode": "raw",
    "response_format": None,
}


def assert_described(config, sampling, changes):
    """As JSON text, in which 1 differs from 1.0 and from true."""
    described = describe_settings(config, sampling)
    expected = STORED_DEFAULTS | changes
    assert json.dumps(described, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_the_defaults_are_stored_as_they_were():
    assert_described(EngineConfig(), {}, {})


def test_settings_that_cannot_change_results_are_left_out():
    free = {"max_num_batched_tokens": 8, "max_num_seqs": 2, "gpu_memory_utilization": 0.5}
    free |= {"tensor_parallel_size": 2, "data_parallel_size": 2, "devices": [3, 2, 1, 0]}
    free |= {"enforce_eager": True, "kvcache_block_size": 32, "enable_prefix_caching": False}
    free |= {"kernel_backend": "xla", "load_format": "dummy", "async_scheduling": False}
    free |= {"decode_burst": 2, "revision": "v1", "download_dir": "hub", "hidden_layers": [0]}
    free |= {"num_tokens_per_iter": 4, "max_prefill_iters": 2}
    for pool in ("num_kvcache_blocks", "kvcache_memory_fraction", "kv_cache_memory_bytes"):
        assert_described(EngineConfig(**free, **{pool: 1}), {}, {})


def test_given_values_are_stored_as_they_were():
    engine = {"max_model_len": None, "rope_scaling_factor": 2, "use_logn_attn": 1}
    engine |= {"hf_overrides": {"rope_theta": 5}, "generation_config": "vllm", "quant_policy": 8}
    plain = {"temperature": 0, "max_tokens": None, "seed": -1, "hidden_states": True}
    plain |= {"response_format": {"type": "json_object"}, "logprobs": 0}
    given = {"stop": "END", "stop_token_ids": range(2), "bad_words": ["b", "a", "b"]}
    given |= {"logit_bias": {7: 500, "8": 1}, "top_k": None, "processor_args": [1]}
    stored = {"stop": ["END"], "stop_token_ids": [0, 1], "bad_words": ["b", "a", "b"]}
    stored |= {"logit_bias": {"7": 100.0, "8": 1.0}, "top_k": 0, "processor_args": [1.0]}
    assert_described(EngineConfig(**engine), plain | given, engine | plain | stored)


@pytest.mark.parametrize("name", ["tekken.json", "tiktoken.model"])
def test_a_changed_vocabulary_is_another_model_unless_the_job_never_listed_it(tmp_path, name):
    def described(content, version):
        (tmp_path / name).write_text(content)
        return describe_model(Source(tmp_path), EngineConfig(load_format="dummy"), version)

    assert described("a", 3) != described("b", 3)
    assert described("a", 1) == {"weights": "dummy"}
