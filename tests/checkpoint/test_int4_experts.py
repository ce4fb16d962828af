import jax
import numpy as np
import pytest

from jaxmind import Engine
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers.sharding import Placement, shard_bytes
from tests.support.checkpoints import GLM4_MOE, MIXTRAL, QWEN2_MOE, QWEN3_MOE, shipped_spec
from tests.support.quantized import (
    PROMPT,
    SHAPE,
    assert_same_logits,
    awq,
    compressed,
    declaration,
    gptq,
    gptq_v2,
    opened,
    pack_checkpoint,
)
from tests.support.turbomind import run, runner, small

pytestmark = pytest.mark.cpu_defaults

# Three groups of 64, which neither two nor four devices can share without padding.
WIDTH = {"moe_intermediate_size": 192}
FAMILIES = {
    "qwen3": (QWEN3_MOE, WIDTH),
    "qwen2": (QWEN2_MOE, WIDTH | {"shared_expert_intermediate_size": 128}),
    "mixtral": (MIXTRAL, {}),
    "glm4": (GLM4_MOE, WIDTH | {"intermediate_size": 192}),
}


def mixture(tiny, name="qwen3"):
    (family, changes), widths = FAMILIES[name]
    return tiny(family, **SHAPE | changes | widths)


@pytest.mark.parametrize(
    ("family", "pack", "group", "options", "tp", "packed"),
    [
        ("qwen3", awq, 64, {}, 1, 8),
        ("qwen3", gptq, 64, {"shuffled": True}, 4, 8),
        ("qwen3", gptq_v2, -1, {}, 8, 8),
        ("qwen2", gptq, 128, {"symmetric": True}, 2, 16),
        ("mixtral", awq, 128, {}, 2, 8),
        ("mixtral", compressed, 32, {"shuffled": True}, 1, 8),
        pytest.param("glm4", awq, 64, {}, 2, 10, marks=pytest.mark.integration),
    ],
)
def test_logits_equal_transformers_on_the_dequantized_weights(
    tiny, tmp_path, family, pack, group, options, tp, packed
):
    reference = pack_checkpoint(mixture(tiny, family), tmp_path, pack, group, **options)
    assert assert_same_logits(reference, tp=tp) == packed


def test_experts_that_differ_run_dense_with_a_warning(tiny, tmp_path, caplog):
    def wanted(name):
        return ".experts." in name and "0.mlp.experts.3.down" not in name

    reference = pack_checkpoint(
        mixture(tiny), tmp_path, compressed, 64, shuffled="apart", wanted=wanted
    )
    assert assert_same_logits(reference) == 1
    assert caplog.text.count("not quantized alike") == 3


def test_converting_keeps_each_experts_order(tiny, tmp_path):
    reference = pack_checkpoint(mixture(tiny), tmp_path / "gptq", gptq, 64, shuffled=True)
    convert(reference.folder, tmp_path / "out", EngineConfig())
    reference.folder = tmp_path / "out"
    assert assert_same_logits(reference, tp=2) == 8
    ours = opened(reference.folder).read("blocks.1.experts.down").dequantize()
    theirs = reference.model.model.layers[1].mlp.experts.down_proj.detach()
    np.testing.assert_array_equal(ours.reshape(theirs.shape), theirs)


def test_converting_quantizes_the_experts_and_spares_the_router(tiny, tmp_path):
    source = mixture(tiny)
    convert(source.folder, tmp_path / "out", EngineConfig(), quantize="int4", group_size=32)
    stored = opened(tmp_path / "out")
    for index, layer in enumerate(source.model.model.layers):
        router = stored.read(f"blocks.{index}.experts.router.weight").dequantize()
        np.testing.assert_array_equal(router, layer.mlp.gate.weight.detach())
        for name in ("gate_up", "down"):
            exact = getattr(layer.mlp.experts, f"{name}_proj").detach().numpy()
            rounded = stored.read(f"blocks.{index}.experts.{name}").dequantize()
            error = np.linalg.norm(rounded.reshape(exact.shape) - exact) / np.linalg.norm(exact)
            assert 0.03 < error < 0.1  # Sixteen levels over a normal distribution give 0.08.


@pytest.mark.parametrize("shuffled", [False, True])
def test_random_weights(tiny, shuffled):
    config = small(hf_overrides={"quantization_config": declaration(gptq, 64, False, shuffled)})
    with Engine(mixture(tiny).folder, config, load_format="dummy") as engine:
        assert np.isfinite(run(engine, PROMPT, 1, output_logits="all").tensors["logits"]).all()
        assert sum(weight.dtype == np.uint8 for weight in runner(engine)._weights) == 8


@pytest.mark.parametrize("tp", [1, 2, 4, 8])
@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_the_kernels_take_a_real_models_experts_at_any_tp(backend, tp):
    placement = Placement(jax.make_mesh((tp,), ("tp",)), jax.numpy.dtype("bfloat16"), backend)
    spec = shipped_spec("30b-a3b", quantization_config=declaration(awq, 128, False, False))
    model = declared_decoder(spec, placement)
    for name in ("gate_up", "down"):
        weight = model.module(f"blocks.0.experts.{name}")
        assert (weight.kernel.backend, weight.group_size) == (backend, 128)
        bytes_per_weight = sum(map(shard_bytes, jax.tree.leaves(weight))) / np.prod(
            weight.matrix.local_shape
        )
        assert bytes_per_weight == 0.5 + 4 / 128
