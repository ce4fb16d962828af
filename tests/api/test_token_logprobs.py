"""The differentiable scorer, against transformers and against the engine's own sampler."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxmind import LLM, SamplingParams, token_logprobs
from jaxmind.checkpoint.params import TensorIndex
from jaxmind.checkpoint.rules import weight_rules
from jaxmind.models.families import read_spec
from jaxmind.models.hf_config import as_dict
from tests.support import tokenizers
from tests.support.checkpoints import (
    DEEPSEEK_V3,
    GEMMA3,
    GEMMA4_ALL,
    GLM4_MOE,
    GLM4_MOE_LITE,
    GPT_OSS,
    MINISTRAL3,
    OLMO3,
    PHI3,
    QWEN2_MOE,
    QWEN3_5,
    SMALL,
    SMOLLM3,
    VOCAB,
    random_prompts,
    shipped_config,
)

TOKENS = np.array(random_prompts(50, 50))
WEIGHTS = np.random.default_rng(0).normal(size=(2, 49)).astype(np.float32)
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@contextmanager
def in_float64(model):
    """A copy of the model. Its own casts to float32 are widened too."""
    import torch

    wide = copy.deepcopy(model).double()
    with patch("torch.float32", torch.float64), patch("torch.Tensor.float", torch.Tensor.double):
        yield wide


def reference(checkpoint, temperature=1.0):
    import torch

    is_hybrid = "linear_attention" in checkpoint.config.get("layer_types", ())
    # In float32, transformers' gradients through DeltaNet are off by more than the tolerance.
    with in_float64(checkpoint.model) if is_hybrid else nullcontext(checkpoint.model) as model:
        ids, named = torch.tensor(TOKENS), dict(model.named_parameters())
        logits = model(ids).logits[:, :-1] / temperature
    scores = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    grads = torch.autograd.grad((scores * torch.tensor(WEIGHTS)).sum(), list(named.values()))
    return scores.detach().numpy(), {name: x.numpy() for name, x in zip(named, grads, strict=True)}


def assert_equals_transformers(checkpoint, params, tokens=TOKENS, temperature=1.0):
    def loss(params, tokens):
        scores = token_logprobs(checkpoint.config, params, tokens, temperature=temperature)
        return (scores * WEIGHTS).sum(), scores

    grads, scores = jit(jax.grad(loss, has_aux=True))(params, tokens)
    expected_scores, expected = reference(checkpoint, temperature)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)
    for name, grad in expected.items():
        assert np.abs(np.asarray(grads[name]) - grad).max() < 1e-4 * max(np.abs(grad).max(), 1), (
            name
        )
    return grads


@pytest.mark.parametrize(
    "model",
    [
        QWEN2_MOE,
        (QWEN2_MOE[0], QWEN2_MOE[1] | {"num_experts": 32}),  # As many as a routing kernel takes.
        GEMMA3,
        PHI3,
        QWEN3_5,
        *(pytest.param(x, marks=pytest.mark.integration) for x in (DEEPSEEK_V3, GLM4_MOE_LITE)),
        *(
            pytest.param(model, marks=pytest.mark.integration)
            for model in (SMOLLM3, OLMO3, MINISTRAL3, GLM4_MOE, GPT_OSS, GEMMA4_ALL)
        ),
    ],
    ids=lambda model: model[0],
)
def test_values_and_gradients(tiny, model, monkeypatch):
    monkeypatch.setattr("jaxmind.layers.causal._CHUNK_TOKENS", 80)
    checkpoint = tiny(model[0], **model[1])
    assert_equals_transformers(checkpoint, checkpoint.params(), temperature=0.8)


@pytest.mark.parametrize(
    "shape",
    [
        "30b-a3b",
        *(
            pytest.param(shape, marks=pytest.mark.integration)
            for shape in ("0.6b", "8b", "9b", "gemma4-26b-a4b", "glm-4.7-flash", "gpt-oss-20b")
        ),
    ],
)
@pytest.mark.parametrize("tokens", [(1, 2), (2, 300)], ids=["one row", "many rows"])
def test_published_shapes_have_gradients(shape, tokens):
    """Layers choose their paths by size, and tiny models do not reach them all."""
    config = as_dict(shipped_config(shape))
    config.pop("quantization_config", None)
    params = {
        name: jax.ShapeDtypeStruct(rule.tensor_shape(name), jnp.bfloat16)
        for rule in weight_rules(read_spec(config), stacked=True).values()
        for name in rule.sources
    }
    loss = jax.grad(lambda params: token_logprobs(config, params, np.ones(tokens, int)).sum())
    assert jax.eval_shape(loss, params) == params


def test_parameters_are_traced_in_one_order_in_every_process(tiny):
    """Or JAX's compilation cache would never hit."""
    index = TensorIndex(read_spec(tiny().config))
    in_order = dict.fromkeys(target.path for target in index.targets.values())
    assert list(index.choose_rules(set(index.targets))) == list(in_order)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_trainers_mesh(tiny, kind):
    mesh = jax.make_mesh((2, 2), ("data", "fsdp"), (kind, kind))

    def place(x, *axes):
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*axes)))

    params = {
        name: place(x, *[None] * (x.ndim - 1), "fsdp" if x.shape[-1] % 2 == 0 else None)
        for name, x in tiny().params().items()
    }
    with jax.set_mesh(mesh):
        assert_equals_transformers(tiny(), params, place(TOKENS, "data"))


def test_agrees_with_the_sampler_wherever_the_padding_is(tiny):
    config, params, prompts = tiny().config, tiny().params(), random_prompts(20, 3, 9, vocab=200)
    tokenizer = tokenizers.byte_level()
    llm = LLM.from_params(config, params, tokenizer, **SMALL)
    assert len(tokenizer) < VOCAB
    sampling = SamplingParams(0.7, 10, True, seed=0, logprobs=0, logprobs_mode="sampled")
    outputs = llm.generate(prompts, sampling)
    tokens = np.full((3, 34), -100)
    for row, start, output in zip(tokens, (0, 17, 4), outputs, strict=True):
        row[start : start + len(output.prompt_token_ids)] = output.prompt_token_ids
        row[20:30] = output.token_ids
    alike = {"temperature": 0.7, "vocab_size": len(tokenizer)}
    scores = token_logprobs(config, params, tokens, attention_mask=tokens >= 0, **alike)
    np.testing.assert_allclose(scores[:, 19:29], [out.logprobs for out in outputs], atol=1e-4)
    assert not scores[tokens[:, 1:] < 0].any()
    assert scores[1, 16] == 0  # A first token has nothing before it.

    # A compiled program cannot raise.
    traced = jnp.asarray(tokens).at[0].set(1)
    unmasked = token_logprobs(config, params, traced, **alike)
    assert np.isnan(unmasked).all(axis=1).tolist() == [False, True, True]


def test_a_frequent_tokens_gradient_survives_bfloat16(tiny):
    import torch

    name, tokens = "model.embed_tokens.weight", np.tile([7, 9], (512, 1))
    first = tiny().model(torch.tensor([[7]])).logits[0, 0].log_softmax(-1)[9]
    [expected] = torch.autograd.grad(first, tiny().model.get_parameter(name))
    score = partial(token_logprobs, tiny().config, tokens=tokens, dtype="bfloat16")
    grad = jit(jax.grad(lambda params: score(params).mean()))(tiny().params())[name]
    assert np.linalg.norm(grad - expected.numpy()) < 0.05 * np.linalg.norm(expected)


def test_segment_ids_and_additive_masks_give_no_number(tiny):
    config, params = tiny().config, tiny().params()

    def loss(params, mask):
        return token_logprobs(config, params, TOKENS, attention_mask=mask).sum()

    ones = jnp.ones(TOKENS.shape)
    segments, additive = ones.at[0, 25:].set(2), (0 * ones).at[0, :5].set(-1e9)
    step = jit(jax.value_and_grad(loss))
    assert step(params, ones)[0] == pytest.approx(reference(tiny())[0].sum(), rel=1e-5)
    for mask in (segments, additive):
        with pytest.raises(ValueError, match="attention_mask holds"):
            loss(params, mask)
        with pytest.raises(ValueError, match="attention_mask holds"):
            jit(partial(loss, mask=mask))(params)
        value, grads = step(params, mask)  # A compiled program cannot raise.
        assert np.isnan(value) and np.isnan(grads["model.norm.weight"]).all()


def test_a_tied_head_is_not_ignored_in_silence(tiny, caplog):
    config = tiny().config | {"tie_word_embeddings": True}
    jax.eval_shape(lambda params: token_logprobs(config, params, [1, 2]), tiny().params())
    assert "Ignoring lm_head.weight, so its gradient is 0" in caplog.text


def test_under_a_transfer_guard(tiny):
    params, weights, name = tiny().params(), jnp.array(WEIGHTS), "model.norm.weight"

    def score(norm):
        return token_logprobs(tiny().config, params | {name: norm}, TOKENS)

    with jax.transfer_guard("disallow"):
        scores, backward = jax.vjp(score, params[name])
        [grad] = backward(weights)
    expected_scores, expected = reference(tiny())
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)
    assert np.abs(grad - expected[name]).max() < 1e-4 * np.abs(expected[name]).max()


def test_one_sequence_in_bfloat16(tiny):
    scores = token_logprobs(
        tiny().model.config, tiny().params(), TOKENS[0].tolist(), dtype="bfloat16"
    )
    assert (scores.shape, scores.dtype) == ((49,), jnp.float32)
    assert 1e-3 < np.abs(scores - reference(tiny())[0][0]).max() < 0.25
    assert token_logprobs(tiny().config, tiny().params(), [5]).shape == (0,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [1, 331]}, "token id 331: use 0 to 330"),
        ({"tokens": [1.0, 2.0]}, "use integers"),
        ({"tokens": [[1, 2], [3]]}, "tokens has rows of different lengths: pad them"),
        ({"attention_mask": [[1, 1], [1]]}, "attention_mask has rows of different lengths"),
        ({"segment_ids": [[1, 1], [1]]}, "segment_ids has rows of different lengths"),
        ({"attention_mask": [1]}, r"attention_mask has shape \(1,\)"),
        ({"attention_mask": [1, 2]}, "holds 2: use 1 for a token and 0 for padding"),
        ({"attention_mask": [-np.inf, 0]}, "holds -inf"),
        ({"attention_mask": [0.0, 0.0]}, "like an additive mask"),
        ({"temperature": 0}, "temperature=0 is invalid"),
        ({"temperature": np.ones(2)}, "use one number"),
        ({"dtype": "int8"}, "dtype='int8' is invalid"),
        ({"segment_ids": [1]}, r"segment_ids has shape \(1,\)"),
        ({"segment_ids": [1.0, 1.0]}, "segment_ids is float64: use integers"),
        ({"top_k": -2}, "top_k=-2 is invalid"),
        ({"top_k": np.array(2.0)}, "top_k is float64"),
        ({"top_p": 1.5}, "top_p=1.5 is invalid"),
        ({"min_p": np.ones(2)}, "use one number"),
        ({"return_entropies": "yes"}, "return_entropies='yes' is invalid"),
        ({"routed_experts": np.zeros((2, 2, 2), int)}, "routed_experts needs a mixture of experts"),
        ({"params": {}}, "params lacks"),
    ],
)
def test_refusals(tiny, change, message):
    given = {"hf_config": tiny().config, "params": tiny().params(), "tokens": [1, 2]}
    with pytest.raises(ValueError, match=message):
        token_logprobs(**given | change)
