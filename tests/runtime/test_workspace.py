"""The workspace that a model cut short gives, against the programs of the whole model."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxmind import LLM, SamplingParams
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.config import EngineConfig
from jaxmind.layers.sharding import TP, Placement, shard_bytes
from jaxmind.models.families import read_spec
from jaxmind.runtime import workspace
from jaxmind.runtime.programs import Key, Programs
from jaxmind.runtime.workspace import cut_short, measure_workspace
from jaxmind.scheduling.limits import Limits
from tests.support.checkpoints import GEMMA3, QWEN2_MOE, SHAPE, SMALL

CONFIG = EngineConfig(max_num_batched_tokens=256, max_num_seqs=4, kvcache_block_size=16)


def model_of(family="llama", changes=None, tp=1):
    spec = read_spec(SHAPE | {"model_type": family} | (changes or {}))
    mesh = Mesh(np.array(jax.devices()[:tp]), (TP,))
    return declared_decoder(spec, Placement(mesh, jnp.dtype("float32"), "xla"))


def test_two_layers_of_each_kind_are_kept():
    model = model_of(*GEMMA3)
    cut = cut_short(model)
    assert [layer.cache.window for layer in cut.spec.layers] == [11, None, 11, None]
    assert (len(cut.blocks), len(model.blocks), len(model.spec.layers)) == (4, 5, 5)


def test_a_layer_in_another_format_is_a_kind_of_its_own():
    declared = {"quant_method": "awq", "modules_to_not_convert": ["layers.4."]}
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 6}
    cut = cut_short(model_of(changes=shape | {"quantization_config": declared}))
    formats = [layer.mlp.down.weight.format_name for layer in cut.blocks]
    assert formats == ["int4", "int4", "dense"]


@pytest.mark.fused
@pytest.mark.parametrize(
    ("tp", "hidden_layers"), [(1, ()), pytest.param(2, (1, 4, 5), marks=pytest.mark.integration)]
)
def test_it_bounds_a_step_of_the_whole_model(monkeypatch, tp, hidden_layers):
    monkeypatch.setattr(workspace, "_RESERVE_BYTES", 0)  # It would dwarf a tiny model.
    model = model_of(QWEN2_MOE[0], QWEN2_MOE[1] | {"num_hidden_layers": 6}, tp)
    config, windows = replace(CONFIG, hidden_layers=hidden_layers), model.spec.cache_groups.windows
    programs = Programs(model, config, Limits(256, 4, 64, 16, windows=windows), 128)
    need = programs[Key("forward", 256)].memory_analysis()
    outputs = need.output_size_in_bytes - need.alias_size_in_bytes
    state = sum(map(shard_bytes, jax.tree.leaves(programs.state)))
    step = state + need.temp_size_in_bytes + 2 * outputs
    assert step < measure_workspace(model, config, 128).bytes_with(128) < 2 * step


def test_a_logits_processors_memory_counts():
    def hungry(logits, _state):
        return jnp.sort(jnp.sin(logits[:, None] * jnp.arange(1000)), axis=1)[:, 500]

    sizes = [
        measure_workspace(model_of(), replace(CONFIG, logits_processor=each), 128).fixed_bytes
        for each in (None, hungry)
    ]
    assert sizes[1] - sizes[0] > 0.5 * 4 * SHAPE["vocab_size"] * 1000 * 4


@pytest.mark.parametrize("as_declared", [True, False])
def test_a_start_measures_again_only_if_the_weights_are_not_as_declared(
    tiny, monkeypatch, as_declared
):
    measured, stats = [], {"bytes_limit": 2**30, "bytes_in_use": 0}

    def measure(model, config, max_len, workers):
        measured.append(model)
        return measure_workspace(model, config, max_len, workers)

    monkeypatch.setattr(Placement, "platform", "tpu")
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: stats)
    monkeypatch.setattr("jaxmind.runtime.memory.measure_workspace", measure)
    if not as_declared:
        other = model_of(changes={"intermediate_size": 8})
        monkeypatch.setattr("jaxmind.engine.startup.declared_decoder", lambda *_: other)
    settings = SMALL | {"num_kvcache_blocks": None, "data_parallel_size": 1 + as_declared}
    with LLM(tiny().folder, enforce_eager=True, **settings) as llm:
        [output] = llm.generate([[1, 2]], SamplingParams(0, 2))
    assert output.token_ids == tiny().greedy([1, 2], 2)
    has_weights = [isinstance(jax.tree.leaves(model)[0], jax.Array) for model in measured]
    assert has_weights == ([False] if as_declared else [False, True])
