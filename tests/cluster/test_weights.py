"""Two processes with two devices each take a trainer's weights and adapters, however it holds them.

transformers gives the expected logprobs.
"""

import json
from pathlib import Path
from queue import SimpleQueue

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from jaxmind import LLM, LoRARequest, SamplingParams
from jaxmind.checkpoint.orbax_reader import OrbaxReader
from tests.support.adapters import WEIGHTS, WITH_LORA
from tests.support.checkpoints import SMALL, random_prompts
from tests.support.processes import results_of

pytestmark = pytest.mark.integration

[PROMPT] = random_prompts(14)
NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"
# The order of the devices in a mesh of "fsdp" by "tp". Devices 0 and 1 are those of process 0.
MESHES = {"tp across": [[0, 1, 2, 3]], "tp within": [[0, 1], [2, 3]], "both": [[0, 2], [3, 1]]}


def grid(order, kind=AxisType.Auto):
    return Mesh(np.array(jax.devices())[np.array(order)], ("fsdp", "tp"), axis_types=(kind,) * 2)


def on(mesh, tensors):
    """Global arrays, cut along each axis that the mesh divides."""

    def place(array):
        axes = zip(mesh.shape.items(), array.shape, strict=False)
        spec = PartitionSpec(*(None if size % count else name for (name, count), size in axes))
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, spec), array.__getitem__
        )

    return jax.tree.map(place, tensors)


def logprobs(llm, adapter=None):
    """Twice, so that each replica takes part."""
    params = SamplingParams(0, 1, prompt_logprobs=0)
    outputs = llm.generate([PROMPT] * 2, params, lora_request=adapter)
    return [list(output.prompt_logprobs) for output in outputs]


def refusal(call, *arguments):
    with pytest.raises(ValueError) as caught:
        call(*arguments)
    return str(caught.value)


def follow_updates(llm, folders, mesh):
    old, new = (load_file(f"{folders[name]}/model.safetensors") for name in ("old", "new"))
    other_mesh, results = grid([[3], [0], [2], [1]], AxisType.Explicit), {"old": [], "new": []}
    updates = [
        ("new", on(other_mesh, new)),
        ("old", old),
        ("new", iter(on(mesh, new).items())),
        ("old", jax.tree.map(jnp.asarray, old)),
        ("new", folders["orbax"]),
        ("old", folders["old"]),
    ]
    first = llm.fingerprint()
    for name, params in updates:
        llm.update_weights(params)
        results[name] += logprobs(llm)
    assert llm.fingerprint() == first

    llm.sleep(level=2)
    params = on(mesh, new)
    with jax.set_mesh(other_mesh), jax.transfer_guard("disallow_explicit"):
        llm.update_weights(params)
    llm.wake()
    assert llm.fingerprint() != first
    return results | {"new": results["new"] + logprobs(llm)}


def follow_adapters(llm, folders, mesh):
    factors = load_file(f"{folders['adapter']}/{WEIGHTS}")
    config = json.loads(Path(folders["adapter"], "adapter_config.json").read_text())
    results = logprobs(llm, LoRARequest("by path", 1, folders["adapter"]))
    mixed = on(grid([[3, 0], [2, 1]], AxisType.Explicit), factors)
    mixed[max(factors)] = jnp.asarray(factors[max(factors)])
    for arrays in (on(mesh, factors), mixed):
        results += logprobs(llm, llm.update_adapter("live", arrays, config))

    spoilt = on(mesh, factors | {min(factors): factors[min(factors)] * np.nan})
    assert "are not finite" in refusal(llm.update_adapter, "live", spoilt, config)
    own_scale = config | {"lora_alpha": 1 + jax.process_index()}
    assert "differ in the scale" in refusal(llm.update_adapter, "live", mixed, own_scale)
    return results + logprobs(llm, "live")


def update_while_generating(llm, weights, mesh):
    """With the weights that the engine has, so the tokens must not change."""
    params, arrays = SamplingParams(0, 60), on(mesh, weights)
    [expected] = llm.generate([PROMPT], params)
    finished = SimpleQueue()
    for _ in range(4):
        llm.submit(PROMPT, params, finished.put)
    for kv in ("keep", "recompute", "keep"):
        llm.update_weights(arrays, kv=kv)
    assert [finished.get().token_ids for _ in range(4)] == [expected.token_ids] * 4


def refuse_differences(llm, weights, mesh):
    index, arrays, version = jax.process_index(), on(mesh, weights), llm.weight_version
    norm, up = ({name: arrays[name]} for name in (NORM, UP))
    nan = weights[UP].copy()
    nan[-1, -1] = np.nan
    cases = {
        f"differ in the tensor {NORM}": (norm, up),
        "differ in the number of tensors": (norm, norm | up),
        "differ in the order of the tensors": (norm | up, up | norm),
        f"differ in the sharding of {UP}": (up, {UP: weights[UP]}),
        f"{UP} has shape (5, 48)": (up, {UP: weights[UP][:5]}),
        f"differ in the largest magnitude in {UP}": ({UP: weights[UP]}, {UP: 2 * weights[UP]}),
        f"NaN or infinity in {UP}": ({UP: weights[UP]}, {UP: nan}),
        "NaN or infinity": (on(mesh, {UP: nan}),) * 2,
        f"differ in the tensor {UP}": (iter(up.items()), iter(())),
        "differ in giving an iterator": (up, iter(up.items())),
    }
    for message, params in cases.items():
        assert message in refusal(llm.update_weights, params[index])
    assert llm.weight_version == version and llm.healthy


def train(folders):
    config, results = json.loads(Path(folders["old"], "config.json").read_text()), {}
    old = load_file(f"{folders['old']}/model.safetensors")
    for name, order in MESHES.items():
        mesh = grid(order)
        with LLM.from_params(config, on(mesh, old), mesh=mesh, **WITH_LORA) as llm:
            update_while_generating(llm, old, mesh)
            refuse_differences(llm, old, mesh)
            adapted = follow_adapters(llm, folders, mesh)
            results[name] = {"adapter": adapted} | follow_updates(llm, folders, mesh)

    with LLM(folders["old"], tensor_parallel_size=4, quantization="fp8", **SMALL) as llm:
        loaded = llm.fingerprint()
        llm.update_weights(on(mesh, {UP: 2 * old[UP]}))
        assert llm.fingerprint() != loaded
        llm.update_weights(on(mesh, old))
        assert llm.fingerprint() == loaded

    with LLM(folders["old"], tensor_parallel_size=4, load_format="dummy", **SMALL) as llm:
        dummy = logprobs(llm)

    everywhere = Mesh(np.array(jax.devices()), ("all",))
    [(_, read)] = OrbaxReader(Path(folders["orbax"])).read([UP], everywhere)
    assert 2 * sum(shard.data.size for shard in read.addressable_shards) == read.size

    # An engine for each process takes global arrays too, and reads files without the others.
    with LLM.from_params(config, on(mesh, old), **SMALL) as llm:
        results["local"] = {"old": logprobs(llm)}
        if jax.process_index() == 1:
            llm.update_weights(folders["orbax"])
            results["local"]["new"] = logprobs(llm)
    return results, dummy


def test_an_engine_follows_a_trainer_on_a_global_mesh(tiny, adapters, tmp_path):
    references = {"old": tiny(), "new": tiny(spread=0.1), "adapter": adapters[0]}
    folders = {name: each.folder for name, each in references.items()} | {"orbax": tmp_path / "7"}
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folders["orbax"], references["new"].params())
    with LLM(folders["old"], tensor_parallel_size=4, load_format="dummy", **SMALL) as llm:
        expected_dummy = logprobs(llm)

    for results, dummy in results_of(train, tmp_path, folders):
        np.testing.assert_allclose(dummy, expected_dummy, atol=1e-5)
        assert results.keys() == {*MESHES, "local"}
        for layout, by_model in results.items():
            for name, found in by_model.items():
                exact = references[name].logprobs(PROMPT)[np.arange(len(PROMPT) - 1), PROMPT[1:]]
                expected = np.broadcast_to(exact, np.shape(found))
                np.testing.assert_allclose(found, expected, atol=2e-4, err_msg=f"{layout}: {name}")
