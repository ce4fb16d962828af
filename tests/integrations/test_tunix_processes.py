"""The real Tunix on a mesh of two processes, with its own model as the reference."""

import socket
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from tests.support.processes import results_of

if not find_spec("tunix"):
    pytest.skip("needs the extra tunix", allow_module_level=True)

pytestmark = pytest.mark.integration

TOKENS, PROMPTS = 8, ["One, two, three,", "Hi"]


def roll_out():
    # JAX's own connections do not go through Python.
    with patch.object(socket.socket, "connect", None), patch.object(socket, "getaddrinfo", None):
        return _roll_out()


def _roll_out():
    from tunix.generate.tokenizer_adapter import TokenizerAdapter
    from tunix.rl.rollout.base_rollout import RolloutConfig

    from jaxmind.integrations.tunix import JaxmindRollout
    from tests.support import tokenizers
    from tests.support.tunix import grid, random_model, random_state, trainer_logprobs

    config = RolloutConfig(
        max_tokens_to_generate=TOKENS, max_prompt_length=32, kv_cache_size=64, return_logprobs=True
    )
    mesh = grid(2, 2)
    model = random_model("qwen3", mesh, lora=True)
    start = partial(
        JaxmindRollout,
        rollout_actor=model,
        tokenizer=TokenizerAdapter(tokenizers.byte_level()),
        mesh=grid(1, 4),
        max_num_batched_tokens=32,
        max_num_seqs=4,
    )
    with pytest.raises(ValueError, match="partial_rollout"):
        start(rollout_config=replace(config, partial_rollout=True))
    rollout, drawn = start(rollout_config=config), []
    for seed, kind in enumerate((nnx.LoRAParam, nnx.Param), 1):
        rollout.release_for_training()
        nnx.update(model, state := random_state(nnx.state(model, kind), mesh, seed))
        with jax.set_mesh(mesh):
            rollout.update_params(state)
            output = rollout.generate(PROMPTS, config)
        whole = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
        local = nnx.merge(nnx.graphdef(model), jax.device_get(whole(nnx.state(model))))
        expected = trainer_logprobs(local, output, config.temperature, TOKENS)
        np.testing.assert_allclose(*map(np.concatenate, (output.logprobs, expected)), atol=1e-4)
        drawn.append(output.tokens)

    tokens = np.arange(1, 9, dtype=np.int32).reshape(2, 4)
    by_row = jax.device_put(tokens, NamedSharding(mesh, PartitionSpec("fsdp")))
    scores = [rollout.get_per_token_logps(x, x) for x in (tokens, by_row)]
    np.testing.assert_allclose(*scores, atol=1e-5)
    with rollout._in_use(), pytest.raises(RuntimeError, match="calls overlap"):
        rollout.generate(PROMPTS, config)
    return drawn


def test_a_rollout_follows_a_model_on_a_global_mesh(tmp_path):
    first, second = results_of(roll_out, tmp_path)
    assert first == second
