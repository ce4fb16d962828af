"""A step has two sums for each layer, and gathers neither weights nor, if it is plain, logits."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import pytest

from jaxmind.models.families import read_spec
from jaxmind.runtime.programs import Key
from tests.support.checkpoints import EXPERTS, HYBRID, LATENT, SHAPE, SMALL, shipped_spec
from tests.support.collectives import Collective, abstract_programs, collectives

HIDDEN, VOCAB = SHAPE["hidden_size"], 4096
SHARED = {"shared_expert_intermediate_size": 35}
# Changes to SHAPE, whether the experts are whole, and the sums in all layers.
MODELS = {
    "dense": ({"model_type": "llama"}, False, 2 * 2),
    "sliced experts": ({"model_type": "qwen3_moe"} | EXPERTS, False, 2 * 2),
    "whole experts": ({"model_type": "qwen3_moe"} | EXPERTS, True, 2 * 2),
    "hybrid": ({"model_type": "qwen3_5_text"} | HYBRID, False, 3 * 2),
    "latent": ({"model_type": "deepseek_v3", **LATENT, "num_hidden_layers": 1}, False, 2),
    # Only the GPU's compiler merges a shared expert's sum with that of the others.
    "a shared expert": ({"model_type": "qwen2_moe"} | EXPERTS | SHARED, True, 2 * 3),
}


def programs_of(name, tp):
    changes, whole, _ = MODELS[name]
    spec = read_spec(SHAPE | {"vocab_size": VOCAB} | changes)
    return abstract_programs(spec, jax.devices()[:tp], expert_parallel=whole, **SMALL)[1]


def check_counts(name, tp, keys):
    def layers(tokens):  # The embedding has one sum too.
        return Counter({Collective("all-reduce", tokens * HIDDEN): MODELS[name][2] + 1})

    def sampling(rows, sharded):
        if not sharded:
            return Counter([Collective("all-gather", rows * VOCAB)])
        # Two numbers for each block and for each device, and then the winning block.
        summaries = Collective("all-gather", rows * 2 * (VOCAB // 128 + tp))
        return Counter([summaries, Collective("all-reduce", rows * 128)])

    programs = programs_of(name, tp)
    for key in keys:
        expected = Counter() if key.kind == "sample" else layers(key.size)
        if key.kind != "forward":
            expected += sampling(key.size, key.sharded)
        found = collectives(programs.lower(key).compile())
        assert found == expected, (name, key, found)


def check_lowering_for_cuda():
    """At the real widths, where no layer may lose its kernel to the padding."""
    for shape, whole in (("8b", False), ("30b-a3b", False), ("30b-a3b", True), ("9b", False)):
        spec = shipped_spec(shape)
        spec = spec.with_layers(dict.fromkeys(spec.layers))
        model, programs = abstract_programs(spec, jax.devices(), "hopper", expert_parallel=whole)
        assert not model.layers_without_kernels()
        for key in (Key("decode", 8, sharded=True), Key("forward", 1024)):
            text = programs.lower(key, "cuda").as_text()
            assert "mhlo.num_partitions = 16" in text and "mosaic_gpu" in text


def on_16_devices(program):
    """In a new process, since this one has 8."""
    subprocess.run(
        [sys.executable, "-c", f"from {__name__} import *\n{program}"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "16"},
        cwd=Path(__file__).parents[2],
        check=True,
        timeout=600,
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_burst_of_one_row(name):
    """XLA turns a lookup of one row into a slice, for which it may gather a whole table."""
    check_counts(name, 4, [Key("decode", 1, sharded=True)])


def test_other_sampling_gathers_the_logits_and_not_the_head():
    check_counts("dense", 4, [Key("decode", 1)])


@pytest.mark.integration
def test_every_step_on_16_devices():
    on_16_devices("""
for name in MODELS:
    check_counts(name, 16, [Key("decode", 4, sharded=True), Key("forward", 16)])
check_counts("dense", 16, [Key("sample", 4, sharded=True), Key("sample", 4)])
""")


@pytest.mark.integration
def test_padding_for_16_devices_changes_no_token(tiny):
    """No size of this model divides by 16."""
    checkpoint, prompt = tiny("qwen3_5_moe_text", **HYBRID | EXPERTS | SHARED), list(range(20))
    on_16_devices(f"""
from jaxmind import LLM, SamplingParams
for whole in (False, True):
    sizes = dict(tensor_parallel_size=16, enable_expert_parallel=whole)
    with LLM({str(checkpoint.folder)!r}, **sizes, **SMALL) as llm:
        [output] = llm.generate([{prompt}], SamplingParams(0, 8))
    assert output.token_ids == {checkpoint.greedy(prompt, 8)}
""")


@pytest.mark.mosaic
def test_steps_lower_for_cuda_on_16_devices():
    on_16_devices("check_lowering_for_cuda()")
