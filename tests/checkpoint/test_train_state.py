"""Which branch of a training state is taken for the weights, and which may be left out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct

from jaxmind import token_logprobs
from jaxmind.checkpoint.params import CallerTensors, TensorIndex
from jaxmind.models.families import read_spec
from tests.support.checkpoints import SHAPE

CONFIG = SHAPE | {"model_type": "llama"}
NORM = "model.norm.weight"
WEIGHTS, OTHERS = {NORM: np.ones(48, np.float32)}, {NORM: np.zeros(48, np.float32)}
MATRIX = np.ones((48, 2), np.float32)


@struct.dataclass
class Adapter:
    a: np.ndarray


def taken(tree):
    return dict(CallerTensors(tree, TensorIndex(read_spec(CONFIG))))


@pytest.mark.parametrize("key", ["params", "policy"])
def test_an_optimizers_state_and_bookkeeping_are_left_out(key):
    adam = optax.adamw(1e-3).init(WEIGHTS)
    for rest in (
        {"opt_state": optax.adafactor(1e-3).init(WEIGHTS)},
        {"optimizer": adam},
        {"state": adam},
        {"m": OTHERS, "v": OTHERS},
        {"step": 3, "loss": jnp.float32(1), "name": "run", "ema": None, "tx": optax.sgd(1)},
        {"files": np.array(["a.jsonl", "b.jsonl"])},
        {"rng": jax.random.PRNGKey(0), "keys": jax.random.split(jax.random.key(0))},
    ):
        assert taken({key: WEIGHTS, **rest})[NORM] is WEIGHTS[NORM]


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"params": WEIGHTS, "lora": {"v": {"a": MATRIX}}}, r"lora\.v\.a beside the weights"),
        ({"params": WEIGHTS, "lora": Adapter(MATRIX)}, "lora beside the weights"),
        ({"state": {"params": WEIGHTS, "prompt": MATRIX}}, r"state\.prompt beside the weights"),
        ({"model": {"params": WEIGHTS}, "policy": OTHERS}, r"model\.params\., policy\.: give one"),
        ({"model": OTHERS, "policy": WEIGHTS}, r"model\., policy\.: give one"),
        ({"params": WEIGHTS, "ema_params": OTHERS}, r"ema_params\., params\.: give one"),
        ({"opt_state": {"mu": OTHERS}}, "only an optimizer's state"),
    ],
)
def test_any_other_branch_is_an_error(tree, message):
    with pytest.raises(ValueError, match=message):
        taken(tree)
    with pytest.raises(ValueError, match=message):
        jax.grad(lambda tree: token_logprobs(CONFIG, tree, [1, 2]).sum())(tree)
