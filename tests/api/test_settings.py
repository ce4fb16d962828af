import pickle

import pytest

from jaxmind import LLM, SamplingParams


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"xyz": 0}, "unknown engine setting 'xyz'; there are .* more"),
        ({"max_model_length": 5}, "did you mean 'max_model_len'"),
        ({"kvcache_block_size": 24}, "24.*multiple of 16"),
        ({"tensor_parallel_size": 9}, "=9 needs 9 devices, and JAX sees 8"),
        ({"gpu_memory_utilization": 0}, "above 0 and at most 1"),
        ({"max_num_seqs": "4"}, "'4'.*integer"),
        ({"dtype": "int8"}, "'int8'.*'bfloat16'"),
        ({"enforce_eager": "no"}, "'no'.*True, False"),
        ({"quant_policy": 2}, "quant_policy=2.*0, 4, 8"),
        ({"data_parallel_size": 3, "tensor_parallel_size": 4}, "needs 12 devices, and JAX sees 8"),
        ({"devices": [0, 0], "data_parallel_size": 2}, "list 2 different indexes"),
        ({"devices": [8]}, "JAX sees 8"),
        ({"max_prefill_iters": 2}, "needs num_tokens_per_iter"),
        ({"kvcache_memory_fraction": 0.5, "num_kvcache_blocks": 4}, "give one"),
        ({"kernel_backend": "hopper"}, "needs a Hopper GPU"),
        ({"num_kvcache_blocks": 10**9}, "no room for num_kvcache_blocks=1000000000"),
        ({"gpu_memory_utilization": 1e-9}, "no room for even one KV block"),
    ],
)
def test_bad_engine_settings(tiny, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny().folder, **settings)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"temperature": -1}, "temperature=-1"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"top_p": -0.1}, "from 0 to 1"),
        ({"max_tokens": 0}, "at least 1"),
        ({"max_tokens": 2.5}, "integer"),
        ({"min_tokens": 65}, "from 0 to 64"),
        ({"n": 0}, "n=0"),
        ({"logprobs": 1025}, "to 1024"),
        ({"logprobs_mode": "cooked"}, "'raw', 'sampled'"),
        ({"stop": [""]}, "non-empty"),
        ({"stop_token_ids": 5}, "use a list"),
        ({"logit_bias": {-1: 1}}, "logit_bias key=-1"),
        ({"logit_bias": {1: float("nan")}}, r"logit_bias\[1\]=nan"),
        ({"response_format": {"type": "xml"}}, "'xml'.*'json_schema'"),
        ({"response_format": {"type": "json_schema"}}, "use {'schema'"),
        ({"response_format": {"type": "choice", "choice": []}}, "use a list of strings"),
        ({"response_format": {"type": "lark", "lark": "a" * 2**21}}, "the limit is 262144"),
    ],
)
def test_bad_sampling_params(params, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**params)


def test_params_own_their_lists_and_pickle():
    stops = ["a"]
    params = SamplingParams(stop=stops, logit_bias={"3": 500})
    stops.append("b")
    assert (params.stop, params.logit_bias) == (("a",), {3: 100})
    assert pickle.loads(pickle.dumps(params)) == params
