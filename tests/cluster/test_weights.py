"""Two processes with two devices each take a trainer's weights and adapters, however it holds them.

transformers gives the expected logprobs.
"""

import json
from pathlib import Path
from queue import SimpleQueue
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from jaxmind import LLM, LoRARequest, SamplingParams
from jaxmind.checkpoint.orbax_reader import OrbaxReader
from jaxmind.runtime import live_weights
from tests.support.adapters import WEIGHTS, WITH_LORA
from tests.support.checkpoints import SMALL, random_prompts
from tests.support.processes import results_of

pytestmark = pytest.mark.integration

[PROMPT] = random_prompts(14)
NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"
TIED_DUMMY = SMALL | {
    "load_format": "dummy",
    "hf_overrides": {"tie_word_embeddings": True},
    "tensor_parallel_size": 4,
}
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
    outputs = llm.generate([PROMPT] * 2, params, False, lora_request=adapter)
    return [list(output.prompt_logprobs) for output in outputs]


def refusal(call, *arguments):
    with pytest.raises(ValueError) as caught:
        call(*arguments)
    return str(caught.value)


def follow_update(llm, weights):
    """From a mesh of another shape and order, and never through the host."""
    other_mesh = grid([[3], [0], [2], [1]], AxisType.Explicit)
    params = on(other_mesh, weights)
    llm.sleep(level=2)
    with jax.set_mesh(other_mesh), jax.transfer_guard("disallow_explicit"):
        llm.update_weights(params)
    llm.wake()
    return logprobs(llm)


def take_every_form(llm, folders, mesh, digests):
    """`digests` has the engine's fingerprints under weights whose logprobs have been checked."""
    old, new = (load_file(f"{folders[name]}/model.safetensors") for name in ("old", "new"))
    assert digests["old"] != digests["new"]
    for name, params in [
        ("old", old),
        ("new", iter(on(mesh, new).items())),
        ("old", jax.tree.map(jnp.asarray, old)),
        ("new", folders["orbax"]),
        ("old", folders["old"]),
    ]:
        llm.update_weights(params)
        assert llm.fingerprint() == digests[name]


def follow_adapters(llm, folders, mesh):
    factors = load_file(f"{folders['adapter']}/{WEIGHTS}")
    config = json.loads(Path(folders["adapter"], "adapter_config.json").read_text())
    results = logprobs(llm, LoRARequest("by path", 1, folders["adapter"]))
    arrays = on(mesh, factors) | {max(factors): jnp.asarray(factors[max(factors)])}
    llm.update_adapter("live", arrays, config)

    spoilt = arrays | on(mesh, {min(factors): factors[min(factors)] * np.nan})
    assert "are not finite" in refusal(llm.update_adapter, "live", spoilt, config)
    own_scale = config | {"lora_alpha": 1 + jax.process_index()}
    assert "differ in the scale" in refusal(llm.update_adapter, "live", arrays, own_scale)
    own_values = {name: x * (1 + jax.process_index()) for name, x in factors.items()}
    assert "the adapter's values" in refusal(llm.update_adapter, "live", own_values, config)
    return results + logprobs(llm, "live")


def update_while_generating(llm, arrays):
    """With the weights that the engine has, so the tokens must not change."""
    params = SamplingParams(0, 16)
    [expected] = llm.generate([PROMPT], params, False)
    finished = SimpleQueue()
    for _ in range(4):
        llm.submit(PROMPT, params, finished.put)
    for kv in ("keep", "recompute"):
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
    old, new = (load_file(f"{folders[name]}/model.safetensors") for name in ("old", "new"))
    trainer = grid([[3, 0], [2, 1]])
    arrays = on(trainer, old)
    for name, order in MESHES.items():
        with LLM.from_params(config, arrays, mesh=grid(order), **WITH_LORA) as llm:
            results[name], digests = {"old": logprobs(llm)}, {"old": llm.fingerprint()}
            update_while_generating(llm, arrays)
            results[name]["adapter"] = follow_adapters(llm, folders, trainer)
            results[name]["new"], digests["new"] = follow_update(llm, new), llm.fingerprint()
            if name == "both":
                refuse_differences(llm, old, trainer)
                take_every_form(llm, folders, trainer, digests)

    with LLM(folders["old"], tensor_parallel_size=4, quantization="fp8", **SMALL) as llm:
        loaded = llm.fingerprint()
        llm.update_weights(on(trainer, {UP: new[UP]}))
        assert llm.fingerprint() != loaded
        llm.update_weights(arrays)
        assert llm.fingerprint() == loaded

    everywhere = Mesh(np.array(jax.devices()), ("all",))
    [(_, read)] = OrbaxReader(Path(folders["orbax"])).read([UP], everywhere)
    assert 2 * sum(shard.data.size for shard in read.addressable_shards) == read.size

    # An engine for each process takes global arrays too, and reads files without the others.
    tied = arrays | {"lm_head.weight": arrays["model.embed_tokens.weight"]}
    with LLM.from_params(config, arrays, **SMALL) as llm:
        if jax.process_index() == 1:
            llm.update_weights(folders["orbax"])
        own = llm.fingerprint()

    with LLM(folders["old"], **TIED_DUMMY) as llm:
        dummy = llm.fingerprint()
        with patch.object(live_weights.logger, "warning") as warning:
            for params, warnings in ((tied, 0), (arrays, 1)):
                llm.update_weights(params)
                assert warning.call_count == warnings
    return results, own, dummy


@pytest.mark.cpu_defaults
def test_an_engine_follows_a_trainer_on_a_global_mesh(tiny, adapters, tmp_path):
    references = {"old": tiny(), "new": tiny(spread=0.1), "adapter": adapters[0]}
    folders = {name: each.folder for name, each in references.items()} | {"orbax": tmp_path / "7"}
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folders["orbax"], references["new"].params())

    results, owns, dummies = zip(*results_of(train, tmp_path, folders), strict=True)
    assert results[0] == results[1] and results[0].keys() == MESHES.keys()
    for name, reference in references.items():
        exact = reference.logprobs(PROMPT)[np.arange(len(PROMPT) - 1), PROMPT[1:]]
        for layout in MESHES:
            for found in results[0][layout][name]:
                np.testing.assert_allclose(found, exact, atol=2e-4, err_msg=f"{layout}: {name}")
    for own, name in zip(owns, ("old", "new"), strict=True):
        with LLM.from_params(tiny().config, folders[name], **SMALL) as llm:
            assert own == llm.fingerprint()
    with LLM(folders["old"], **TIED_DUMMY) as llm:
        assert dummies == (llm.fingerprint(),) * 2
