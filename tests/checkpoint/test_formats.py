"""A format that is only listed in QUANTIZED_FORMATS works in linear layers and in experts."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxmind import LLM, SamplingParams
from jaxmind.checkpoint.finding import find_model
from jaxmind.checkpoint.loader import open_checkpoint
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers import formats
from jaxmind.models.families import FAMILIES, read_spec
from tests.support import mixed_layers
from tests.support.checkpoints import SMALL, random_prompts
from tests.support.int8_format import Int8Format, Int8Matrix

pytestmark = pytest.mark.cpu_defaults

CONFIG = mixed_layers.CONFIG | {"quantization_config": {"quant_method": "int8"}}
[PROMPT] = random_prompts(14)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, CONFIG["model_type"], mixed_layers.family)
    monkeypatch.setattr(formats, "QUANTIZED_FORMATS", (*formats.QUANTIZED_FORMATS, Int8Format))


def test_a_checkpoint_in_a_new_format_runs(tmp_path):
    weights, tensors, rng = mixed_layers.random_weights(), {}, np.random.default_rng(0)
    for name, weight in weights.items():
        if not name.endswith("_proj.weight"):
            tensors[name] = weight
            continue
        codes = rng.integers(-127, 128, weight.shape, np.int8)
        scales = rng.uniform(0.001, 0.004, (len(weight), 1)).astype(np.float32)
        tensors |= {f"{name}.codes": codes, f"{name}.scales": scales}
        weights[name] = codes * scales
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    with LLM(tmp_path, tensor_parallel_size=2, **SMALL) as llm:
        [output] = llm.generate([PROMPT], SamplingParams(0, 1, logprobs=0))
        name = "model.layers.2.mlp.experts.0.up_proj.weight"
        with pytest.raises(ValueError, match="is int8 in this engine"):
            llm.update_weights({name: weights[name]})
        with pytest.raises(ValueError, match=r"would lose model\.layers\.0\..* they are int8"):
            llm.sleep(level=2)
        assert llm.generate([PROMPT], SamplingParams(0, 1))[0].token_ids == output.token_ids
    exact = mixed_layers.reference_logprobs(weights, PROMPT)[-1]
    assert output.token_ids == [exact.argmax()]
    np.testing.assert_allclose(output.logprobs, [exact.max()], atol=1e-4)


def test_converting_to_a_new_format(tmp_path):
    weights = mixed_layers.random_weights()
    convert(mixed_layers.save(tmp_path, weights), tmp_path / "out", EngineConfig(), quantize="int8")
    source, config = find_model(tmp_path / "out", EngineConfig())
    stored = open_checkpoint(source, read_spec(config)).read("blocks.2.experts.down")
    experts = [weights[f"model.layers.2.mlp.experts.{i}.down_proj.weight"] for i in range(4)]
    assert isinstance(stored, Int8Matrix)
    np.testing.assert_allclose(stored.dequantize(), np.vstack(experts), atol=1 / 254)


def test_random_weights_in_a_new_format(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with LLM(tmp_path, load_format="dummy", enforce_eager=True, **SMALL) as llm:
        params = jax.tree.leaves(llm._client.cores[0].runner.model)
        # Four matrices in each of six layers, and the head.
        assert sum(param.dtype == np.int8 for param in params) == 25
