"""Layers may differ in heads, head size, RoPE, window and MLP, and each chooses its own kernel."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import LLM, SamplingParams, token_logprobs
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from jaxmind.layers.cache_spec import KVShape, PagedCacheSpec
from jaxmind.layers.rope import DynamicRope
from jaxmind.layers.sharding import Placement
from jaxmind.models.cache_groups import CacheGroups
from jaxmind.models.decoder import Decoder
from jaxmind.models.families import FAMILIES
from tests.support import mixed_layers
from tests.support.checkpoints import SMALL, random_prompts
from tests.support.mixed_layers import CONFIG, LAYERS, random_weights, reference_logprobs

PROMPTS = random_prompts(37, 1, 50)
WEIGHTS = random_weights()


@pytest.fixture(autouse=True)
def family(monkeypatch):
    monkeypatch.setitem(FAMILIES, CONFIG["model_type"], mixed_layers.family)


def assert_matches(llm, weights, prompts=PROMPTS):
    outputs = llm.generate(prompts, SamplingParams(0, 12, logprobs=0))
    for prompt, output in zip(prompts, outputs, strict=True):
        exact = reference_logprobs(weights, prompt + output.token_ids[:-1])[len(prompt) - 1 :]
        assert output.token_ids == exact.argmax(axis=1).tolist()
        np.testing.assert_allclose(output.logprobs, exact.max(axis=1), atol=1e-4)


@pytest.mark.parametrize("tp", [pytest.param(1, marks=pytest.mark.integration), 2])
def test_unlike_layers_through_the_paged_cache_and_after_an_update(tmp_path, tp):
    with LLM(mixed_layers.save(tmp_path, WEIGHTS), tensor_parallel_size=tp, **SMALL) as llm:
        assert_matches(llm, WEIGHTS)
        assert_matches(llm, WEIGHTS, [PROMPTS[0]] * 2)
        assert llm.metrics().prefix_hit_tokens > 0
        llm.update_weights(updated := random_weights(seed=1))
        assert_matches(llm, updated)


def test_unlike_layers_without_a_cache():
    tokens = PROMPTS[0]
    expected = reference_logprobs(WEIGHTS, tokens)[range(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(token_logprobs(CONFIG, WEIGHTS, tokens), expected, atol=1e-4)


@pytest.mark.integration
def test_unlike_layers_once_converted(tmp_path):
    convert(mixed_layers.save(tmp_path, WEIGHTS), tmp_path / "out", EngineConfig())
    with LLM(tmp_path / "out", tensor_parallel_size=4, **SMALL) as llm:
        assert_matches(llm, WEIGHTS)


@pytest.mark.parametrize("seed", range(8))
def test_no_two_layers_keep_their_kv_in_one_place(seed):
    rng, shapes = np.random.default_rng(seed), [KVShape(8, 256), KVShape(2, 512), KVShape(1, 64)]
    windows = [None, 128]
    caches = [PagedCacheSpec(rng.choice(shapes), rng.choice(windows)) for _ in range(30)]
    for tp in (1, 3):
        groups, taken = CacheGroups.of(caches, tp), set()
        for cache, (group, array, part, parts) in zip(caches, groups.indexes, strict=True):
            held, width = groups.arrays[array], cache.shape.width(tp)
            assert cache.shape in getattr(held, "shapes", [held]) and part < parts
            assert (held.width(tp), groups.windows[group]) == (parts * width, cache.window)
            own = {(group, array, at) for at in range(part * width, (part + 1) * width, 64)}
            assert not own & taken
            taken |= own


def test_each_layer_chooses_its_own_kernel():
    layers = [replace(LAYERS[0], head_dim=size) for size in (512, 384, 96, 384)]
    placement = Placement(jax.make_mesh((1,), ("tp",)), jnp.dtype("bfloat16"), "hopper")
    model = Decoder(mixed_layers.family(None, layers), placement)
    assert [layer.mixer.kernel.backend for layer in model.blocks] == ["hopper", "xla"] * 2
    assert model.layers_without_kernels() == {"no attention kernel takes head_dim=384": 2}


def test_a_fallback_warns_and_a_backend_that_was_asked_for_refuses(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("jaxmind.runtime.devices.obstacle", lambda *_: None)
    start = partial(LLM, mixed_layers.save(tmp_path, WEIGHTS), enforce_eager=True, **SMALL)
    with pytest.raises(ValueError, match=r"'hopper' cannot run: .* head_dim=16; use 'auto'"):
        start(kernel_backend="hopper")
    start().close()
    assert "slow XLA code in 3 of the layers: no attention kernel" in caplog.text
    assert "no grouped matmul kernel takes" in caplog.text


def test_sliding_layers_have_one_window():
    with pytest.raises(ValueError, match=r"windows of different sizes \(9, 20\)"):
        mixed_layers.family(None, [replace(LAYERS[0], window=size) for size in (9, None, 20)])


def test_one_rope_scale_serves_all_layers():
    spec = mixed_layers.family(None)

    def with_dynamic_ropes(*factors):
        dynamic = (
            layer.with_mixer(rope=DynamicRope(layer.rope.dim, 1e4, factor, 256))
            for layer, factor in zip(spec.layers[1:], factors, strict=False)
        )
        return spec.with_layers([spec.layers[0], *dynamic])

    assert spec.rope_scale(512) == 1
    assert with_dynamic_ropes(4.0, 4.0).rope_scale(512) == 4 * 512 / 256 - 3
    with pytest.raises(ValueError, match="depend on the length in different ways"):
        with_dynamic_ropes(4.0, 2.0)
