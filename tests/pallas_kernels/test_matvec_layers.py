"""One token's linear layers and experts reach the matvec kernels whole."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh

from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.layers.experts import ExpertChoices, ExpertsSpec
from jaxmind.layers.formats import own_config
from jaxmind.layers.formats.dense import DENSE
from jaxmind.layers.mlp import GatedMLPSpec
from jaxmind.layers.norm import Normed, NormSpec
from jaxmind.layers.sharding import TP, Placement
from jaxmind.layers.sigmoid_routing import SigmoidRouting
from jaxmind.layers.sublayer import BuildContext
from jaxmind.models.families import read_spec
from tests.support.attention import assert_close
from tests.support.gates import CLAMPED

pytestmark = pytest.mark.mosaic

HIDDEN = 64
PLAIN = ExpertsSpec(count=32, top_k=2, width=64, normalised=True)
EXPERTS = {
    "a gated shared expert": replace(PLAIN, normalised=False, shared=GatedMLPSpec(64)),
    "sigmoid scores": replace(
        PLAIN, sigmoid=SigmoidRouting(2.5), shared=GatedMLPSpec(64), shared_gate=False
    ),
    "biases and scales": replace(PLAIN, bias=True, gate=CLAMPED, expert_scales=True),
}


def placement(dtype, backend):
    return Placement(Mesh(np.array(jax.devices()[:1]), (TP,)), jnp.dtype(dtype), backend)


def run_experts(spec, dtype, backend):
    """On the same random float16 values, whatever the dtype."""
    rng = np.random.default_rng(0)

    def draw(shape, spread, dtype=dtype):
        return jnp.asarray(rng.normal(0, spread, shape).astype("float16"), dtype)

    layer = spec.build(BuildContext(HIDDEN, NormSpec(0.5), DENSE, placement(dtype, backend)))
    for _, node in nnx.iter_graph(layer):
        if isinstance(node, nnx.Param):
            node.set_value(draw(node.get_value().shape, 0.3, node.get_value().dtype))

    def call(layer, x, scale, residual):
        choices = ExpertChoices()
        return layer(Normed(x, scale, 0.5), residual, choices=choices), choices.made

    arguments = layer, draw((1, HIDDEN), 2), draw(HIDDEN, 1), draw((1, HIDDEN), 1)
    return jax.jit(call)(*arguments)


@pytest.mark.parametrize("spec", EXPERTS.values(), ids=EXPERTS)
def test_one_tokens_experts_match_xla(spec, interpreted, monkeypatch):
    expected, expected_choices = run_experts(spec, "float32", "xla")
    monkeypatch.delattr("pallas_kernels.routing.dispatch")  # No other path is left.
    y, choices = run_experts(spec, "float16", "hopper")
    np.testing.assert_array_equal(choices, expected_choices)
    assert_close(y, np.asarray(expected, float), "float16")


def lowered_mlp(family, quantization, width):
    sizes = {"hidden_size": 1024, "intermediate_size": width, "moe_intermediate_size": width}
    config = {"model_type": family, "num_hidden_layers": 1, "num_attention_heads": 8, **sizes}
    spec = read_spec(config | {"vocab_size": 8, "quantization_config": quantization})
    layer = declared_decoder(spec, placement("bfloat16", "hopper")).blocks[0]
    call = jax.jit(lambda layer, x: layer.feed_forward(layer.mlp_norm(x), residual=x))
    traced = call.trace(layer, jax.ShapeDtypeStruct((1, 1024), jnp.bfloat16))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("family", "quantization", "launches"),
    [
        ("qwen3", own_config("int4", 128), 2),
        ("qwen3", own_config("fp8", None), 2),
        ("qwen3_moe", None, 4),  # The router and its choice take two.
        ("qwen3_moe", {"quant_method": "mxfp4"}, 4),
    ],
)
def test_an_mlp_has_no_launch_for_its_small_operations(family, quantization, launches):
    text = lowered_mlp(family, quantization, 768)
    assert text.count("custom_call @mosaic_gpu") == launches
    assert "matvec" in text and "stablehlo.rsqrt" not in text


def test_large_quantized_matrices_keep_the_tiled_kernels():
    assert "quantized_matvec" not in lowered_mlp("qwen3_moe", own_config("fp8", None), 32768)
    assert "quantized_matvec" in lowered_mlp("qwen3_moe", own_config("fp8", None), 4096)
