import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind.checkpoint.dummy import random_decoder
from jaxmind.layers.sharding import TP, Placement
from jaxmind.models.families import read_spec

CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 16,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 8,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
}


@pytest.mark.parametrize("tp", [1, 2])
def test_padding_goes_to_no_expert_and_changes_no_live_token(tp):
    mesh = jax.sharding.Mesh(jax.devices()[:tp], TP)
    model = random_decoder(read_spec(CONFIG), Placement(mesh, jnp.dtype("float32"), "xla"))
    run = jax.jit(lambda layer, x, live: layer.experts(layer.mlp_norm(x), None, live))
    x = np.random.default_rng(0).standard_normal((6, 32), np.float32)
    live = np.array([False, True, True, False, True, False])

    padded = np.asarray(run(model.blocks[0], x, live))
    alone = np.asarray(run(model.blocks[0], x[live], None))
    assert alone.all()
    np.testing.assert_allclose(padded[live], alone, rtol=1e-4, atol=1e-9)
    assert not padded[~live].any()
