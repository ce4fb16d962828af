"""The kernels take published experts of awkward widths, in each format, with little padding."""

import jax
import jax.numpy as jnp
import pytest

from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.layers.formats import own_config
from jaxmind.layers.sharding import Placement, shard_bytes
from tests.support.checkpoints import shipped_spec
from tests.support.fp8_checkpoints import SCHEMES
from tests.support.quantized import awq, declaration

FORMATS = {
    "dense": None,
    "fp8": own_config("fp8", None),
    "block": SCHEMES["block"].config,
    "int4": declaration(awq, 32, False, False),
    "mxfp4": {"quant_method": "mxfp4"},
}
# Hidden size, width, experts, and the formats whose groups divide the hidden size.
SHAPES = {
    "gpt-oss": (2880, 2880, 32, ["dense", "fp8", "mxfp4"]),
    "Gemma 4": (2816, 704, 128, FORMATS),
    "GLM-4.7-Flash": (2048, 1536, 64, FORMATS),
    "Moonlight": (2048, 1408, 64, FORMATS),
    "DeepSeek V3": (7168, 2048, 256, FORMATS),
}


@pytest.mark.parametrize(("tp", "whole"), [(1, False), (2, False), (8, False), (8, True)])
@pytest.mark.parametrize("name", SHAPES)
def test_no_expert_falls_back_to_xla(name, tp, whole):
    hidden, width, experts, formats = SHAPES[name]
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts": experts}
    mesh, dtype = jax.make_mesh((tp,), ("tp",)), jnp.dtype("bfloat16")
    for key in formats:
        spec = shipped_spec(
            "30b-a3b", num_hidden_layers=1, quantization_config=FORMATS[key], **sizes
        )
        layer = declared_decoder(spec, Placement(mesh, dtype, "hopper", expert_parallel=whole))
        weights = [layer.module(f"blocks.0.experts.{part}") for part in ("gate_up", "down")]
        assert [weight.kernel.obstacle for weight in weights] == [None, None], key
        assert {weight.format_name for weight in weights} == {key.replace("block", "fp8")}
        # Eight slices of a narrow expert need more padding, and then it should stay whole.
        if tp < 8 or whole:
            needed = 3 * hidden * width * experts * spec.weight_format.bytes_per_weight(2)
            assert tp * sum(map(shard_bytes, jax.tree.leaves(weights))) < 1.1 * needed, key
