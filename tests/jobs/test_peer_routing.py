"""A benchmark of experts is fair only if the peer's random weights make it read as many as ours.

transformers' models stand in for vLLM's. Their routers and layer scalars have the same names.
"""

import pytest

from jaxmind.jobs.peers import VllmWorker
from jaxmind.jobs.workloads import SHAPES
from tests.support.checkpoints import shipped_config, shipped_spec

pytestmark = pytest.mark.integration

ROWS = 32
# The depth, the hidden size and the routers stay as they are, since those decide the routing.
NARROW = {"vocab_size": 1024, "intermediate_size": 8, "moe_intermediate_size": 8}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 2, "v_head_dim": 8, "head_dim": 64}


def drawn_like_vllm(shape):
    """Every parameter and stored buffer is tiny, and comes from the same seed."""
    import torch
    from transformers import AutoConfig, AutoModel

    fields = shipped_config(shape)
    fields.pop("quantization_config", None)
    fields |= {name: size for name, size in NARROW.items() if name in fields}
    model = AutoModel.from_config(AutoConfig.for_model(**fields))
    for tensor in model.state_dict().values():
        tensor.uniform_(-1e-3, 1e-3, generator=torch.Generator().manual_seed(1234))
    return model


def has_own_experts(shape):
    return not shape.endswith(("-fp8", "-int4")) and shipped_spec(shape).has_experts


@pytest.mark.parametrize("shape", list(filter(has_own_experts, SHAPES)))
def test_tokens_spread_over_the_experts_of_every_layer(shape):
    import torch

    model, worker, chosen = drawn_like_vllm(shape), VllmWorker(), []
    worker.get_model = lambda: model
    worker.spread_routers()
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
    with torch.no_grad():  # The first embeddings repeat the router's rows, so they are left out.
        model(torch.arange(512, 512 + 4 * ROWS).reshape(ROWS, 4))

    experts = shipped_spec(shape).layers[-1].mlp
    if_uniform = experts.count * (1 - (1 - experts.top_k / experts.count) ** ROWS)
    read = [len(each.reshape(ROWS, 4, -1)[:, -1].unique()) for each in chosen]
    assert read == pytest.approx([if_uniform] * len(read), rel=0.15)
    assert len(read) >= model.config.num_hidden_layers - 1
