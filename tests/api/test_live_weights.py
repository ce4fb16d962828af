"""Engines that are built from a trainer's arrays, and follow them, against transformers."""

import copy
import os
import threading
from queue import SimpleQueue

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from etils.epath.backend import os_backend
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from jaxmind import LLM, SamplingParams
from tests.support import tokenizers
from tests.support.checkpoints import (
    GEMMA3,
    GLM4_MOE,
    GPT_OSS,
    MIXTRAL,
    OLMO3,
    PHI3,
    QWEN2_MOE,
    QWEN3_5_MOE,
    SMALL,
    random_prompts,
)
from tests.support.compiles import compilations

[PROMPT] = random_prompts(37)
GREEDY = SamplingParams(0, 5, logprobs=0)
NORM, QUERY = "model.norm.weight", "model.layers.1.self_attn.q_proj.weight"


def assert_follows(llm, checkpoint):
    [output] = llm.generate([PROMPT], GREEDY)
    exact = checkpoint.logprobs(PROMPT + output.token_ids[:-1])[len(PROMPT) - 1 :]
    assert output.token_ids == exact.argmax(axis=1).tolist()
    np.testing.assert_allclose(output.logprobs, exact.max(axis=1), atol=1e-4)
    return output


def trained(checkpoint, names=None, seed=1):
    import torch

    changed, generator = copy.deepcopy(checkpoint), torch.Generator().manual_seed(seed)
    for name, weight in changed.model.named_parameters():
        if names is None or name in names:
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return changed


def weights_of(llm):
    return [[np.asarray(w) for w in loop.runner._weights] for loop in llm._client.cores]


def assert_loads_as_its_files_do(llm, checkpoint, **settings):
    [expected] = weights_of(LLM(checkpoint.folder, **SMALL, **settings))
    for replica in weights_of(llm):
        jax.tree.map(np.testing.assert_array_equal, replica, expected)


def nested(params):
    tree = {}
    for name, array in params.items():
        *parents, leaf = (int(part) if part.isdecimal() else part for part in name.split("."))
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = array
    return tree


def sharded(params, mesh):
    """The first axis over one of the mesh's, and the last over the other, where they divide."""

    def place(x):
        spec = [None] * x.ndim
        for axis, name in zip((0, -1), mesh.axis_names, strict=True):
            spec[axis] = name if x.shape[axis] % mesh.shape[name] == 0 else None
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))

    return jax.tree.map(place, params)


@pytest.fixture(scope="module")
def base(tiny):
    return tiny("qwen3", attention_bias=True)


@pytest.fixture(scope="module")
def engine(base):
    with LLM.from_params(base.model.config, base.params(), decode_burst=1, **SMALL) as llm:
        yield llm


@pytest.fixture
def llm(engine, base):
    yield engine
    engine.wake()
    engine.update_weights(base.params())


def test_an_update_compiles_nothing_and_drops_cached_prefixes(llm, base):
    version, new = assert_follows(llm, base).weight_version, trained(base)
    params, hits = new.params(), llm.metrics().prefix_hit_tokens
    with compilations() as seen:
        assert llm.update_weights(params) == llm.weight_version == version + 1
        assert llm.metrics().cached_blocks == 0
        for array in params.values():  # As a trainer's next step would.
            array.delete()
        output = assert_follows(llm, new)
    assert not seen
    assert llm.metrics().prefix_hit_tokens == hits
    assert (output.weight_version, output.token_versions) == (version + 1, [version + 1] * 5)


def test_a_partial_update_may_hold_one_part_of_a_fused_layer(llm, base):
    names = QUERY, "model.layers.0.mlp.up_proj.weight", "model.layers.0.self_attn.k_norm.weight"
    new = trained(base, names)
    params = {name: new.params()[name] for name in names}
    before = jax.tree.map(np.array, params)
    llm.update_weights(iter(params.items()))
    assert_follows(llm, new)
    jax.tree.map(np.testing.assert_array_equal, params, before)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"model.nrom.weight": np.ones(48)}, "did you mean 'model.norm.weight'"),
        ({QUERY: np.ones((48, 96))}, r"has shape \(48, 96\), but the config implies \(96, 48\)"),
        ({QUERY: np.ones((96, 48), np.int8)}, "is int8: use floats"),
        ({QUERY: None}, "is a NoneType"),
        ({QUERY: np.full((96, 48), np.nan)}, f"NaN or infinity in {QUERY}:"),
        ({"model": {"norm": {"weight": np.ones(48)}}}, "twice"),
    ],
)
def test_a_mapping_is_checked_before_anything_changes(llm, fault, message):
    before, version = weights_of(llm), llm.weight_version
    with pytest.raises(ValueError, match=message):
        llm.update_weights({NORM: jnp.zeros(48), **fault}.items())
    jax.tree.map(np.testing.assert_array_equal, weights_of(llm), before)
    assert llm.weight_version == version


def test_an_iterator_that_fails_half_way_counts_as_an_update(llm, base):
    new, version = trained(base, [NORM]), assert_follows(llm, base).weight_version
    with pytest.raises(ValueError, match=r"(?s)unknown tensor.*have been written"):
        llm.update_weights(iter([(NORM, new.params()[NORM]), ("other", np.ones(1))]))
    assert assert_follows(llm, new).weight_version == version + 1
    for nothing, message in (({}, "is empty"), (3, "use a mapping"), ([1], "use pairs")):
        with pytest.raises(ValueError, match=message):
            llm.update_weights(nothing)
    assert llm.weight_version == version + 1


def test_misplaced_calls_neither_hang_nor_write(llm, base):
    def sleepy():
        llm.sleep()
        yield NORM, jnp.zeros(48)

    with pytest.raises(RuntimeError, match="iterator of its own weights"):
        llm.update_weights(sleepy())
    with pytest.raises(ValueError, match=r"outside jax\.jit"):
        jax.jit(llm.update_weights)({NORM: jnp.zeros(48)})
    with pytest.raises(ValueError, match=r"weights under actor\., critic\.: give one"):
        llm.update_weights({part: {NORM: jnp.zeros(48)} for part in ("actor", "critic")})
    llm.update_weights(
        {"params": {"params": base.params()}, "mu": {NORM: jnp.zeros(48)}, "step": 3}
    )
    assert_follows(llm, base)


def test_an_open_request_goes_on_with_the_new_weights(llm, base):
    new, version = trained(base), llm.weight_version
    stream = llm.stream([PROMPT], SamplingParams(0, 9))
    early = [token for _ in range(3) for token in next(stream).token_ids]
    llm.sleep()
    llm.update_weights(new.params())
    llm.wake()
    rest = list(stream)
    assert early == base.greedy(PROMPT, 3)
    assert [token for delta in rest for token in delta.token_ids] == new.greedy(PROMPT + early, 6)
    assert {v for delta in rest for v in delta.token_versions} == {version + 1}


@pytest.mark.parametrize("level", ["disallow", "disallow_explicit"])
def test_a_trainers_transfer_guard_does_not_stop_the_engine(base, level):
    new = trained(base)
    first, second = base.params(), new.params()
    second[NORM] = np.asarray(second[NORM])
    with jax.transfer_guard(level), LLM.from_params(base.config, first, **SMALL) as llm:
        llm.sleep()
        llm.update_weights(second)
        llm.wake()
        assert_follows(llm, new)
        llm.fingerprint()
        llm.generate([PROMPT], SamplingParams(n=2, max_tokens=1, repetition_penalty=1.1))
        [score] = llm.score([PROMPT[:-1]], [PROMPT[-1:]])
    assert score.logprob == pytest.approx(new.logprobs(PROMPT)[-2, PROMPT[-1]], abs=1e-4)


def test_a_branch_that_would_be_dropped_stops_an_update(llm, base, tmp_path, caplog):
    params, version = base.params(), llm.weight_version
    lora = {"q_proj": {"a": jnp.ones((48, 2))}}
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, other in ((1, "opt_state"), (2, "lora")):
            items = {"params": ocp.args.StandardSave(params), other: ocp.args.StandardSave(lora)}
            manager.save(step, args=ocp.args.Composite(**items))
    for tree in ({"params": params, "lora": lora}, tmp_path):
        with pytest.raises(ValueError, match=r"lora\.q_proj\.a beside the weights under params"):
            llm.update_weights(tree)
        with pytest.raises(ValueError, match=r"lora\.q_proj\.a"):
            LLM.from_params(base.config, tree, **SMALL)
    assert "and not from" not in caplog.text
    (tmp_path / "2").rename(tmp_path / "best")
    assert llm.update_weights(tmp_path) == version + 1
    assert "and not from best/lora/_METADATA" in caplog.text
    assert_follows(llm, base)


def test_a_tokenizer_object_brings_its_generation_config(base, talker):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(talker)
    llm = LLM.from_params(base.config, base.params(), tokenizer, **SMALL)
    [output] = llm.generate([PROMPT], SamplingParams(0, 3, logit_bias={101: 100}))
    assert (output.token_ids, output.finish_reason) == ([101], "stop")


def test_sleep_frees_the_pool_and_wake_compiles_nothing(llm, base):
    assert_follows(llm, base)
    pool = llm._client.cores[0].runner.caches
    with compilations() as seen:
        llm.sleep()
        llm.sleep()
        assert all(array.is_deleted() for array in pool)
        with pytest.raises(RuntimeError, match="asleep: call wake"):
            llm.generate([PROMPT], GREEDY)
        assert llm.metrics().total_seqs == 0
        llm.wake()
        llm.wake()
        assert_follows(llm, base)
    assert not seen


def test_other_threads_wait_for_wake(llm, base):
    llm.sleep()
    outputs = []
    thread = threading.Thread(target=lambda: outputs.extend(llm.generate([PROMPT], GREEDY)))
    thread.start()
    while not llm.metrics().waiting_seqs:
        assert thread.is_alive()
    llm.wake()
    thread.join()
    assert outputs[0].token_ids == base.greedy(PROMPT, 5)


def test_wake_without_room_leaves_the_engine_asleep(llm, base, monkeypatch):
    def exhausted(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    llm.sleep()
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=r"call wake\(\) again"):
        patch.setattr("jaxmind.runtime.runner.zeros_like", exhausted)
        llm.wake()
    with pytest.raises(RuntimeError, match="asleep"):
        llm.generate([PROMPT])
    llm.wake()
    assert_follows(llm, base)


@pytest.mark.integration
def test_a_trainers_mesh_and_shardings(base, monkeypatch):
    def refuse(array):
        assert not array.shape, f"an array of shape {array.shape} went to the host"
        return to_host(array)

    to_host = type(jnp.zeros(()))._value.fget
    mesh = Mesh(np.array(jax.devices()[7:3:-1]).reshape(2, 2), ("model", "data"))
    elsewhere, new = jax.make_mesh((4, 2), ("fsdp", "tp")), trained(base)
    first, second = sharded(base.params(), mesh), sharded(new.params(), elsewhere)
    # A CPU ignores JAX's transfer guard, so this watches the way to the host.
    with monkeypatch.context() as patch, jax.set_mesh(elsewhere):
        patch.setattr("jax._src.array.ArrayImpl._value", property(refuse))
        llm = LLM.from_params(base.config, nested(first), mesh=mesh, **SMALL)
        llm.sleep()
        heard = SimpleQueue()
        llm.submit(PROMPT, GREEDY, heard.put)
        llm.update_weights(second)
    llm.wake()
    assert heard.get(timeout=300).token_ids == new.greedy(PROMPT, 5)
    replicas = [loop.runner for loop in llm._client.cores]
    assert [[d.id for d in runner.placement.mesh.devices] for runner in replicas] == [
        [7, 5],
        [6, 4],
    ]
    jax.tree.map(np.testing.assert_array_equal, *weights_of(llm))
    llm.close()
    with pytest.raises(RuntimeError, match="closed"):
        llm.update_weights(second)


@pytest.mark.parametrize(
    ("model", "tp", "stored"),
    [
        (QWEN2_MOE, 4, False),
        (MIXTRAL, 1, True),
        (GEMMA3, 1, False),
        (PHI3, 2, False),
        (QWEN3_5_MOE, 2, False),
        (OLMO3, 4, False),
        (GLM4_MOE, 2, True),
        (GPT_OSS, 4, False),
    ],
    ids=[
        "stacked experts",
        "separate experts",
        "gemma3",
        "phi3",
        "qwen3_5",
        "olmo3",
        "glm4_moe",
        "gpt_oss",
    ],
)
def test_families(tiny, model, tp, stored):
    checkpoint = tiny(model[0], **model[1])
    params = load_file(checkpoint.folder / "model.safetensors") if stored else checkpoint.params()
    pairs = reversed(params.items())
    llm = LLM.from_params(checkpoint.config, pairs, tensor_parallel_size=tp, **SMALL)
    assert_loads_as_its_files_do(llm, checkpoint, tensor_parallel_size=tp)


def test_a_tied_head_may_be_given_too(tiny, caplog):
    tied = tiny(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    params = tied.params()
    embedding = params["model.embed_tokens.weight"]
    llm = LLM.from_params(tied.config, params | {"lm_head.weight": embedding + 0}, **SMALL)
    assert not caplog.records
    llm.update_weights({"lm_head.weight": embedding + 1, **params})
    assert llm.update_weights({"lm_head.weight": embedding + 1}) == 1
    assert caplog.text.count("Ignoring lm_head.weight") == 2
    assert_loads_as_its_files_do(llm, tied)


def test_orbax_checkpoints(base, llm, tmp_path):
    mesh, new = jax.make_mesh((4, 2), ("fsdp", "tp")), trained(base)
    options = ocp.CheckpointManagerOptions(step_prefix="step")
    with ocp.CheckpointManager(tmp_path / "run", options=options) as manager:
        for step, checkpoint in ((9, new), (10, base)):
            weights = jax.tree.map(nnx.Param, nested(sharded(checkpoint.params(), mesh)))
            state = {"params": nnx.State(weights), "step": step, "momentum": jnp.zeros(3)}
            manager.save(step, args=ocp.args.StandardSave(state))
    (tmp_path / "run" / "step_11").mkdir()
    assert_loads_as_its_files_do(LLM.from_params(base.config, tmp_path / "run", **SMALL), base)
    llm.update_weights(tmp_path / "run" / "step_9")
    assert_follows(llm, new)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "flat", base.params())
    (tmp_path / "flat" / "config.json").write_text((base.folder / "config.json").read_text())
    assert_loads_as_its_files_do(LLM(tmp_path / "flat", **SMALL), base)
    (tmp_path / "flat" / "_METADATA").write_text("{")
    (tmp_path / "none").mkdir()
    for folder, message in (("flat", "damaged or incomplete"), ("none", "no Orbax checkpoint")):
        with pytest.raises(ValueError, match=message):
            llm.update_weights(tmp_path / folder)


def test_orbax_checkpoints_in_a_bucket(base, llm, tmp_path, monkeypatch):
    """A folder stands in for the bucket. No client of a cloud, and so not Orbax, gets its name."""
    new, bucket = trained(base), "gs://bucket"
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step, checkpoint in ((9, base), (10, new)):
            manager.save(step, args=ocp.args.StandardSave(checkpoint.params()))

    def local(path):
        return os.fspath(path).replace(bucket, str(tmp_path))

    class Store:
        def __getattr__(self, method):
            return lambda path, *arguments: getattr(os_backend, method)(local(path), *arguments)

        def glob(self, pattern):
            if pattern.startswith(f"{bucket}/private"):
                raise PermissionError("403 Forbidden")
            found = os_backend.glob(local(pattern))
            return [x.replace(str(tmp_path), bucket) for x in found] if "://" in pattern else found

    opened = set()

    def in_the_folder(method):
        def call(checkpointer, path, **options):
            opened.add(str(path))
            return method(checkpointer, local(path), **options)

        return call

    monkeypatch.setattr(epath.gpath._GPath, "_backend", Store())
    for name in ("metadata", "restore"):
        monkeypatch.setattr(ocp.Checkpointer, name, in_the_folder(getattr(ocp.Checkpointer, name)))

    llm.update_weights(f"{bucket}/run")
    assert_follows(llm, new)
    step = epath.Path(f"{bucket}/run/9")
    assert_loads_as_its_files_do(LLM.from_params(base.config, step, **SMALL), base)
    assert opened == {f"{bucket}/run/10/default", f"{bucket}/run/9/default"}
    for path, message in (
        (f"{bucket}/none", "no Orbax checkpoint in gs://bucket/none"),
        (f"{bucket}/private", "cannot be read: 403"),
        ("unknown://run", "Orbax has no reader"),
    ):
        with pytest.raises(ValueError, match=message):
            llm.update_weights(path)
    with pytest.raises(ValueError, match=r"give it to LLM\.from_params"):
        LLM(f"{bucket}/run")


def test_tokenizers(base, talker):
    own, params = tokenizers.byte_level(), base.params()
    for given in (own, talker):
        llm = LLM.from_params(base.config, params, given, **SMALL)
        assert llm.encode("Hello") == [own.encode("Hello")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": {NORM: np.ones(48)}}, "params lacks lm_head.weight, "),
        ({"params": iter([(NORM, np.ones(48))])}, "params lacks lm_head.weight, "),
        ({"hf_config": "config.json"}, "use a dict, or a transformers config"),
        ({"load_format": "dummy"}, "load_format is for files"),
        ({"mesh": jax.devices}, "use a Mesh"),
        ({"kv_cache_memory_bytes": 1}, "clash: give one"),
        ({"hf_overrides": {"quantization_config": {"quant_method": "awq"}}}, "must be dense"),
    ],
)
def test_refusals(base, change, message):
    with pytest.raises(ValueError, match=message):
        LLM.from_params(**{"hf_config": base.config, "params": base.params()} | SMALL | change)


def test_the_pool_can_be_sized_in_bytes(base):
    settings = SMALL | {"num_kvcache_blocks": None}
    llm = LLM(base.folder, kv_cache_memory_bytes=200_000, **settings)
    page = 2 * 16 * 2 * 2 * 16 * 4  # Layers, tokens, K and V, heads, their size, and bytes.
    assert 200_000 - page < sum(x.nbytes for x in llm._client.cores[0].runner.caches) <= 200_000
    small = LLM(base.folder, kv_cache_memory_bytes=2 * page, **settings)
    with pytest.raises(ValueError, match=r"what the KV pool holds.* kv_cache_memory_bytes"):
        small.generate([[1] * 20])
    with pytest.raises(ValueError, match=f"kv_cache_memory_bytes=9 .* at least {2 * page}"):
        LLM(base.folder, kv_cache_memory_bytes=9, **settings)
