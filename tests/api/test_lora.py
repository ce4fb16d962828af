"""Adapters through `LLM`, against transformers' model with PEFT's merge of each."""

import shutil
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxmind import LLM, LoRARequest, SamplingParams, token_logprobs
from jaxmind.layers.linear import Linear
from jaxmind.layers.lora import LoRA
from jaxmind.layers.sharding import Unplaced
from tests.support import fp8_checkpoints, quantized, tokenizers
from tests.support.adapters import WITH_LORA, assert_each_follows, peft_model, save_adapter
from tests.support.checkpoints import GEMMA3, OLMO3, PHI3, QWEN3_5, SMALL, random_prompts
from tests.support.compiles import compilations

[PROMPT] = random_prompts(37)
GREEDY = SamplingParams(0, 9, ignore_eos=True)
SLOW = pytest.mark.integration


@pytest.fixture(scope="module")
def engine(tiny):
    with LLM(tiny().folder, decode_burst=3, **WITH_LORA) as llm:
        yield llm


@pytest.fixture
def llm(engine):
    engine.reset_prefix_cache()
    yield engine
    for name in engine.adapter_names:
        engine.remove_adapter(name)
    assert engine.metrics().total_seqs == 0


def on_device(adapter):
    return jax.tree.map(jnp.array, adapter.factors())


def cached_tokens(llm, choice):
    return llm.generate([PROMPT], GREEDY, False, lora_request=choice)[0].num_cached_tokens


def test_more_adapters_than_places_share_a_call_with_the_base(llm, tiny, adapters):
    choices = [None, *(adapter.request for adapter in adapters)] * 2
    with compilations() as seen:
        outputs = assert_each_follows(llm, choices, [tiny(), *adapters] * 2)
    assert not seen
    assert len({tuple(output.logprobs) for output in outputs[:4]}) == 4


def test_adapters_outlast_a_sleep_that_frees_the_weights(llm, tiny, adapters):
    request = llm.update_adapter("live", on_device(adapters[0]), adapters[0].lora_config)
    assert_each_follows(llm, [request], adapters[:1])
    arrays = jax.tree.leaves(llm._client.cores[0].runner.model)
    llm.sleep(level=2)
    assert all(array.is_deleted() for array in arrays)
    llm.update_weights(tiny().params())
    llm.wake()
    assert_each_follows(llm, [request, None], [adapters[0], tiny()])


def test_every_call_takes_an_adapter(llm, tiny, adapters):
    first, second, _ = adapters
    expected = first.greedy(PROMPT, 9)
    assert expected != tiny().greedy(PROMPT, 9)
    deltas = llm.stream([PROMPT], GREEDY, lora_request=first.request)
    assert [token for delta in deltas for token in delta.token_ids] == expected
    llm.add_request(PROMPT, GREEDY, lora_request=first.request)
    finished = []
    while not llm.is_finished():
        finished += llm.step()[0]
    assert [tokens for _, tokens in finished] == [expected]

    choices = [first.request, None, second.request]
    scores = llm.score(PROMPT[:20], [PROMPT[20:]] * 3, False, lora_request=choices)
    for score, reference in zip(scores, [first, tiny(), second], strict=True):
        exact = reference.logprobs(PROMPT)[np.arange(19, 36), PROMPT[20:]]
        assert score.logprob == pytest.approx(exact.sum(), abs=1e-3)


def test_the_default_adapter_can_be_replaced(llm, tiny, adapters):
    first, second, _ = adapters
    assert llm.update_adapter(None, first.folder) is None and not llm.adapter_names
    assert_each_follows(llm, [None, second.request], [first, second])
    llm.remove_adapter(None)
    assert_each_follows(llm, [None], [tiny()])


def test_a_seed_draws_the_same_beside_other_adapters(llm, adapters):
    params, request = SamplingParams(1.0, 9, seed=3), adapters[0].request
    [alone] = llm.generate([PROMPT], params, False, lora_request=request)
    both = llm.generate([PROMPT] * 2, params, False, lora_request=[None, request])
    assert both[1].token_ids == alone.token_ids


def test_prefixes_are_found_by_content_and_not_by_name(llm, adapters, tmp_path):
    first, second, _ = adapters
    request = LoRARequest("mine", 1, shutil.copytree(first.folder, tmp_path / "mine"))
    assert [cached_tokens(llm, x) for x in (None, first.request, request)] == [0, 0, 32]
    shutil.copytree(second.folder, request.lora_path, dirs_exist_ok=True)
    [output] = assert_each_follows(llm, [request], [second])
    assert output.num_cached_tokens == 0
    second.edited(request.lora_path, lora_alpha=7)
    assert cached_tokens(llm, request) == 0


def test_a_live_adapters_version_follows_its_content(llm, adapters):
    """lm-eval's cache outlasts the process, so a count of updates would not do."""
    first, factors = adapters[0], on_device(adapters[0])
    name = next(iter(factors))
    versions = []
    for given in (factors, factors | {name: factors[name].at[0, 0].add(1e-6)}, on_device(first)):
        versions.append(llm.adapter_version(llm.update_adapter("a", given, first.lora_config)))
    assert versions[0] == versions[2] != versions[1]


def test_the_kv_pool_gets_what_the_places_leave(tiny, monkeypatch):
    def size_pools(model, *_):
        lora = model.module("blocks.0.mlp.down").lora
        raise InterruptedError(lora and isinstance(lora.a.get_value(), jax.Array))

    monkeypatch.setattr("jaxmind.engine.startup.size_pools", size_pools)
    with pytest.raises(InterruptedError, match="True"):
        LLM(tiny().folder, **WITH_LORA)


def test_xla_cannot_merge_the_factors_into_the_weight():
    """On a GPU it joins matmuls that share an operand, which would copy the weight in each step."""

    def layer(x, weight, a, b):
        linear = Linear(Unplaced(jnp.float32), mlp=8, hidden=8)
        linear.weight.array.set_value(weight)
        linear.lora = LoRA(a, b, bands=1)
        return linear(x)

    lines = jax.jit(layer).lower(*np.ones((4, 8, 8), np.float32)).as_text().splitlines()
    assert ["%arg0" in line for line in lines if "dot_general" in line] == [True, False, False]


def test_an_update_touches_nothing_else(llm, tiny, adapters):
    first, second, third = adapters
    request = llm.update_adapter("policy", on_device(first), first.lora_config)
    before = llm.weight_version, llm.fingerprint()
    old = weakref.ref(llm._inputs.adapters.named["policy"])
    assert_each_follows(llm, [request, None, second.request], [first, tiny(), second])
    llm.update_adapter("policy", factors := on_device(third), third.lora_config)
    for array in factors.values():
        array.delete()  # As a trainer's next step would.
    outputs = assert_each_follows(llm, ["policy", None, second.request], [third, tiny(), second])
    assert [output.num_cached_tokens for output in outputs] == [0, 32, 32]
    assert old() is None
    assert (llm.weight_version, llm.fingerprint()) == before

    factors = on_device(first)
    with compilations() as seen, jax.transfer_guard("disallow"):
        llm.update_adapter("policy", factors, first.lora_config)
        assert_each_follows(llm, [request], [first])
    assert not seen
    assert all(isinstance(x, jax.Array) for x in llm._inputs.adapters.named["policy"].factors[0])


def test_open_requests_keep_their_version_through_an_update_and_a_sleep(llm, adapters):
    finished = []
    for adapter in adapters:
        llm.update_adapter("policy", adapter.factors(), adapter.lora_config)
        llm.add_request(PROMPT, GREEDY, lora_request="policy")
        for _ in range(2):
            finished += llm.step()[0]
    llm.sleep()
    llm.remove_adapter("policy")
    llm.wake()
    while not llm.is_finished():
        finished += llm.step()[0]
    assert [tokens for _, tokens in sorted(finished)] == [x.greedy(PROMPT, 9) for x in adapters]


def test_an_adapter_stays_through_an_update_of_the_base_that_keeps_kv(llm, tiny, adapters):
    first = adapters[0]
    llm.add_request(PROMPT, GREEDY, lora_request=first.request)
    finished = llm.step()[0] + llm.step()[0] + llm.step()[0]
    llm.update_weights(tiny().params(), kv="keep")
    while not llm.is_finished():
        finished += llm.step()[0]
    assert [tokens for _, tokens in finished] == [first.greedy(PROMPT, 9)]


def test_factors_may_be_nested_and_sharded_on_a_trainers_mesh(llm, tiny, adapters):
    mesh, tree = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[4:]), {}
    for name, array in adapters[0].factors().items():
        module, side, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
        spec = PartitionSpec("model") if side == "lora_A" else PartitionSpec(None, "data")
        tree.setdefault(module, {})[side] = jax.device_put(array, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        request = llm.update_adapter("policy", tree, {"lora_alpha": 6})
        scores = token_logprobs(
            tiny().config, tiny().params(), PROMPT, adapter=tree, lora_config={"lora_alpha": 6}
        )
    assert_each_follows(llm, [request], adapters[:1])
    exact = adapters[0].logprobs(PROMPT)[np.arange(36), PROMPT[1:]]
    np.testing.assert_allclose(scores, exact, atol=2e-4)


def test_a_write_that_fails_loses_no_adapter(llm, adapters, monkeypatch):
    def fail(stacks, *_):
        monkeypatch.undo()
        stacks[0].delete()
        raise RuntimeError("lost")

    assert_each_follows(llm, [adapters[0].request], adapters[:1])
    monkeypatch.setattr("jaxmind.runtime.adapter_store._put", fail)
    assert_each_follows(llm, [x.request for x in adapters], adapters)


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
def test_a_bad_update_leaves_the_old_adapter(llm, adapters, place):
    first, second, _ = adapters
    llm.update_adapter("policy", first.folder)
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_B.weight"
    factors = second.factors() | {name: np.full((32, 8), np.nan, np.float32)}
    with pytest.raises(ValueError, match=r"'policy'.* layers.0.self_attn.v_proj are not finite"):
        llm.update_adapter("policy", jax.tree.map(place, factors), second.lora_config)
    assert_each_follows(llm, ["policy"], [first])


def test_mistakes_are_named(llm, tiny, adapters):
    first, plain = adapters[0], LLM(tiny().folder, enforce_eager=True, **SMALL)
    llm.update_adapter("policy", first.folder)
    shapes = {"lora_A": (9, 48), "lora_B": (32, 9)}
    wide = {"layers.0.self_attn.v_proj": {side: np.ones(x) for side, x in shapes.items()}}
    for call, message in [
        (lambda: plain.generate([[1]], lora_request=first.request), "enable_lora=True"),
        (lambda: plain.update_adapter("a", first.folder), "enable_lora=True"),
        (lambda: llm.generate([[1]], lora_request="polcy"), "did you mean 'policy'"),
        (lambda: llm.generate([[1]], lora_request=[None] * 2), "2 of lora_request for 1"),
        (lambda: llm.generate([[1]], lora_request=[{}]), "use a jaxmind.LoRARequest"),
        (lambda: llm.update_adapter("a", first.factors()), "use a dict with lora_alpha"),
        (lambda: llm.update_adapter("a", first.folder, {}), "leave lora_config out"),
        (
            lambda: llm.update_adapter("a", wide, {"lora_alpha": 1}),
            "rank is 9, and max_lora_rank=8",
        ),
        (lambda: llm.remove_adapter("a"), "unknown adapter 'a'"),
        (lambda: llm.remove_adapter(first.request), "use a string"),
        (lambda: LoRARequest("a", 0, "path"), "lora_int_id=0"),
        (lambda: LLM("m", lora_modules=["a=x", "a=y"]), "'a' twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.cpu_defaults
def test_an_adapters_folder_loads_its_base_and_its_own_tokenizer(adapters, tmp_path):
    first, second, _ = adapters
    tokenizers.byte_level().save_pretrained(first.edited(tmp_path))
    with LLM(tmp_path, lora_modules={"other": second.folder}, **WITH_LORA) as llm:
        chats, params = [[{"role": "user", "content": "Hi"}]] * 2, SamplingParams(0, 1, logprobs=0)
        outputs = llm.chat(chats, params, False, lora_request=[None, "other"])
    for output, reference in zip(outputs, [first, second], strict=True):
        exact = reference.logprobs(output.prompt_token_ids)[-1, output.token_ids]
        np.testing.assert_allclose(output.logprobs, exact, atol=2e-4)
    with pytest.raises(ValueError, match=r"base cannot be found.* this adapter as lora_path"):
        LLM(first.edited(tmp_path, base_model_name_or_path="/moved"), **SMALL)


@pytest.mark.cpu_defaults
@pytest.mark.parametrize(
    ("family", "tp", "places", "is_live"),
    [
        (("qwen2", {}), 4, 1, True),
        pytest.param(QWEN3_5, 2, 2, True, marks=SLOW),
        pytest.param(PHI3, 2, 1, False, marks=SLOW),
        pytest.param(GEMMA3, 3, 2, False, marks=SLOW),
        pytest.param(OLMO3, 4, 2, False, marks=SLOW),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else None,
)
def test_factors_follow_each_familys_layout(tiny, tmp_path, family, tp, places, is_live):
    """test_routed_experts.py has shared experts, and several replicas."""
    base = tiny(family[0], **family[1])
    first, second = (save_adapter(base, tmp_path / str(i), i) for i in (0, 1))
    with LLM(base.folder, tensor_parallel_size=tp, **WITH_LORA | {"max_loras": places}) as llm:
        llm.update_adapter(
            "b", on_device(second) if is_live else second.factors(), second.lora_config
        )
        assert_each_follows(llm, [first.request, "b", None], [first, second, base], length=1)


@pytest.mark.parametrize(
    "family", [("llama", {}), pytest.param(QWEN3_5, marks=SLOW)], ids=lambda family: family[0]
)
def test_token_logprobs_has_pefts_values_and_gradients(tiny, family):
    import torch

    base, tokens = tiny(family[0], **family[1]), np.array([PROMPT[:12]])
    model = peft_model(base, rank_pattern={"k_proj": 2}, exclude_modules=["up_proj"])
    logprobs = model(torch.tensor(tokens)).logits[0].log_softmax(-1)[range(11), tokens[0, 1:]]
    logprobs.sum().backward()
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}

    def total(factors):
        options = {"adapter": factors, "lora_config": model.peft_config["default"]}
        scores = token_logprobs(base.config, base.params(), tokens, **options)
        return scores.sum(), scores[0]

    factors = {name: jnp.array(x.detach().numpy()) for name, x in trained.items()}
    gradients, scores = jax.grad(total, has_aux=True)(factors)
    np.testing.assert_allclose(scores, logprobs.detach(), atol=1e-4)
    for name, x in trained.items():
        np.testing.assert_allclose(gradients[name], x.grad, atol=1e-3 * float(x.grad.abs().max()))


@SLOW
@pytest.mark.cpu_defaults
@pytest.mark.parametrize("weights", ["int4", "fp8"])
def test_the_base_may_be_quantized(tiny, tmp_path, weights):
    source, folder = tiny("qwen3", **fp8_checkpoints.SHAPE), tmp_path / "base"
    if weights == "int4":
        base = quantized.pack_checkpoint(source, folder, quantized.gptq, 32, shuffled=True)
    else:
        base = fp8_checkpoints.pack_checkpoint(source, folder, fp8_checkpoints.SCHEMES["block"])
    adapter = save_adapter(base, tmp_path / "adapter")
    with LLM(folder, tensor_parallel_size=2, **WITH_LORA) as llm:
        assert_each_follows(llm, [adapter.request, None], [adapter, base], length=1)
