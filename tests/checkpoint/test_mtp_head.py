"""Loading Qwen3.5's MTP head. tests/api/test_mtp.py has the drafts that it makes."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from jax.sharding import Mesh
from safetensors.numpy import load_file, save_file

from jaxmind.checkpoint.dummy import declared_decoder, random_decoder
from jaxmind.checkpoint.finding import find_model
from jaxmind.checkpoint.loader import load_decoder, open_checkpoint
from jaxmind.checkpoint.source import INDEX
from jaxmind.cli.convert import convert
from jaxmind.config import EngineConfig
from jaxmind.layers.batch import PagedBatch
from jaxmind.layers.sharding import Placement, shard_bytes, zeros_like
from jaxmind.models.families import read_spec
from jaxmind.models.mtp import with_mtp_head
from tests.support import fp8_checkpoints, hub, quantized
from tests.support.checkpoints import QWEN3_5, QWEN3_5_MOE, random_prompts, shipped_spec
from tests.support.mtp import add_head
from tests.support.multimodal import save_multimodal

[TOKENS] = random_prompts(14)
WIDE = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 64, "spread": 0.08}
LAYER = "mtp.layers.0"


@pytest.fixture(scope="module")
def moe(tiny):
    return tiny(QWEN3_5_MOE[0], **QWEN3_5_MOE[1])


def placement(tp=1, dtype="float32", backend="xla", **options):
    return Placement(Mesh(jax.devices()[:tp], ("tp",)), jnp.dtype(dtype), backend, **options)


def found(folder, **settings):
    source, config = find_model(folder, EngineConfig(**settings))
    return source, with_mtp_head(read_spec(config), config)


def head_weights(folder):
    checkpoint = open_checkpoint(*found(folder))
    return {path: checkpoint.read(path).dequantize() for path in checkpoint.paths if "mtp" in path}


def assert_head_follows(model, checkpoint):
    """Given transformers' hidden states, at every position."""
    size = len(TOKENS) - 1

    @jax.jit
    def logits(model, cache, hidden):
        per_token = jnp.arange(size), jnp.ones(size), jnp.zeros(size, int), jnp.ones(size, bool)
        lengths = jnp.array([size])
        batch = PagedBatch(*per_token, lengths, lengths, (jnp.array([[1]]),), page_size=16)
        embedded = model.embedding.look_up(jnp.array(TOKENS[1:]))
        return model.logits(model.mtp(embedded, hidden, cache, batch)[0])

    ours = logits(model, zeros_like(model.abstract_caches(32)[-1]), checkpoint.hidden(TOKENS[:-1]))
    np.testing.assert_allclose(ours, checkpoint.head_logits(TOKENS), atol=3e-4)


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        (QWEN3_5, {"tp": 4}),
        (QWEN3_5_MOE, {}),
        pytest.param(QWEN3_5_MOE, {"tp": 2}, marks=pytest.mark.integration),
        pytest.param(
            QWEN3_5_MOE, {"tp": 2, "expert_parallel": True}, marks=pytest.mark.integration
        ),
    ],
    ids=["dense, tp 4", "experts", "experts, tp 2", "whole experts, tp 2"],
)
def test_the_heads_logits_are_those_of_transformers_layer(tiny, tmp_path, family, devices):
    checkpoint = add_head(tiny(family[0], **family[1]), tmp_path)
    assert_head_follows(load_decoder(*found(tmp_path), placement(**devices)), checkpoint)


@pytest.mark.parametrize("prefix", ["", "model.", "model.language_model."])
def test_the_head_may_have_a_prefix_and_its_own_way_to_store_experts(tiny, moe, tmp_path, prefix):
    plain = add_head(moe, tmp_path / "plain")
    whole = save_multimodal(tmp_path / "whole", "qwen3_5_moe", tiny)
    other = add_head(whole, tmp_path / "other", plain.head, prefix=prefix, stacked=True)
    assert f"{LAYER}.mlp.experts.0.up_proj.weight" in plain.head.tensors()
    np.testing.assert_equal(head_weights(other.folder), head_weights(plain.folder))


def test_the_heads_own_shard_is_downloaded_when_it_is_needed(moe, tmp_path, monkeypatch):
    plain, folder = add_head(moe, tmp_path / "plain"), moe.copy(tmp_path / "repository")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    save_file(plain.head.tensors(), folder / "mtp.safetensors")
    places = {name: file.name for file in folder.glob("*.safetensors") for name in load_file(file)}
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    served = hub.serve(folder, tmp_path / "snapshot", monkeypatch)
    np.testing.assert_equal(head_weights(served), head_weights(plain.folder))


@pytest.mark.integration
def test_an_fp8_checkpoint_quantizes_the_heads_layer_and_not_its_input(tiny, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    checkpoint = add_head(tiny(QWEN3_5[0], **QWEN3_5[1] | WIDE), tmp_path / "dense")
    scheme, rng = fp8_checkpoints.SCHEMES["block"], np.random.default_rng(0)
    folder = checkpoint.copy(tmp_path / "fp8", quantization_config=scheme.config)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in checkpoint.head.body.named_parameters("mtp"):
        if name.endswith("_proj.weight"):
            codes, scales, dense = fp8_checkpoints.random_matrix(scheme, weight.shape, rng)
            tensors |= {name: codes, name + scheme.scale_suffix: scales}
            weight.data = torch.tensor(dense)
    save_file(tensors, folder / "model.safetensors")
    model = load_decoder(*found(folder), placement(2))
    linears = model.mtp.fc, model.mtp.layer.mixer.qkv
    assert [linear.weight.format_name for linear in linears] == ["dense", "fp8"]
    assert_head_follows(model, checkpoint)


@pytest.mark.integration
def test_a_gptq_checkpoint_leaves_the_head_dense(tiny, tmp_path):
    source = tiny(QWEN3_5_MOE[0], **QWEN3_5_MOE[1] | WIDE)
    pack = partial(quantized.pack_checkpoint, wanted=lambda layer: ".experts." in layer)
    packed = pack(source, tmp_path / "packed", quantized.gptq, 64)
    quantized.redeclare(packed.folder, dynamic={"-:.*attn.*": {}, "-:.*mtp.*": {}})
    checkpoint = add_head(packed, tmp_path / "out", stacked=True)
    source, spec = found(checkpoint.folder)
    for model in (declared_decoder(spec, placement()), load_decoder(source, spec, placement())):
        layers = model.blocks[1], model.mtp.layer
        assert [layer.experts.down.format_name for layer in layers] == ["int4", "dense"]
    assert_head_follows(model, checkpoint)


@pytest.mark.integration
def test_a_converted_checkpoint_has_the_head_only_if_asked(moe, tmp_path):
    original = add_head(moe, tmp_path / "original").folder
    for name, flags in {"with": ["--keep-mtp"], "without": []}.items():
        result = CliRunner().invoke(convert, [str(original), str(tmp_path / name), *flags])
        assert result.exit_code == 0, result.exception
    np.testing.assert_equal(head_weights(tmp_path / "with"), head_weights(original))
    assert quantized.opened(tmp_path / "with").paths == quantized.opened(moe.folder).paths
    with pytest.raises(ValueError, match=r"converted without an MTP head: .* --keep-mtp"):
        head_weights(tmp_path / "without")


def test_a_missing_or_damaged_head_is_explained(tiny, moe, tmp_path):
    with pytest.raises(ValueError, match=r"has no MTP head .* transformers drops"):
        head_weights(moe.folder)
    with pytest.raises(ValueError, match=r"only for Qwen3\.5, and model_type is 'llama'"):
        head_weights(tiny().folder)
    tensors = load_file(path := add_head(moe, tmp_path).folder / "model.safetensors")
    del tensors["mtp.pre_fc_norm_hidden.weight"]
    save_file(tensors, path)
    with pytest.raises(ValueError, match=r"lacks mtp\.pre_fc_norm_hidden\.weight"):
        head_weights(tmp_path)
    assert not any("mtp" in path for path in quantized.opened(tmp_path).paths)


@pytest.mark.parametrize(
    "change",
    [
        {"mtp_num_hidden_layers": 0},
        {"mtp_num_hidden_layers": 2},
        {"mtp_use_dedicated_embeddings": True},
    ],
)
def test_another_kind_of_head_is_refused(moe, change):
    [(key, value)] = change.items()
    with pytest.raises(ValueError, match=f"{key}={value}"):
        with_mtp_head(read_spec(moe.config), moe.config | change)


@pytest.mark.integration
def test_a_dummy_head_changes_no_other_weight(moe):
    spec = read_spec(moe.config)
    plain, drafting = (
        dict(jax.tree.leaves_with_path(random_decoder(each, placement())))
        for each in (spec, with_mtp_head(spec, moe.config))
    )
    assert len(drafting) > len(plain)
    for path, weight in plain.items():
        np.testing.assert_array_equal(drafting[path], weight)


def test_the_9bs_head_adds_one_layer_of_weights_and_of_kv():
    spec = with_mtp_head(shipped_spec("9b"), {"model_type": "qwen3_5_text"})
    model = declared_decoder(spec, placement(1, "bfloat16", "hopper"))
    assert not model.layers_without_kernels()
    assert len(model.abstract_caches(1)) == 8 + 1
    matrices = 4096 * (2 * 4096 + (32 + 4 + 4 + 16) * 256 + 3 * 12288)
    assert sum(map(shard_bytes, jax.tree.leaves(model.mtp))) == pytest.approx(2 * matrices, 1e-3)
