"""What RL asks of the differentiable scorer: packing, entropies, filters, replay, and memory."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

from jaxmind import LLM, SamplingParams, token_logprobs
from tests.api.test_token_logprobs import TOKENS, WEIGHTS, jit, reference
from tests.support.checkpoints import (
    GEMMA3,
    GLM4_MOE,
    PHI3,
    QWEN2_MOE,
    QWEN3_5,
    SMALL,
    random_prompts,
)
from tests.support.plain_model import llama_shapes, plain_logprobs
from tests.support.plugin import FUSED
from tests.support.routers import on_routers

NORM = "model.norm.weight"


def assert_close(actual, expected, name=""):
    assert np.abs(np.asarray(actual) - expected).max() < 1e-4 * max(np.abs(expected).max(), 1), name


@pytest.mark.parametrize("model", [GEMMA3, PHI3, QWEN3_5], ids=lambda model: model[0])
def test_packed_sequences_equal_separate_ones(tiny, model):
    """Windows, LongRoPE's switch at 44 tokens, and recurrent state."""
    checkpoint = tiny(model[0], **model[1])
    segments = np.array(
        [[7] * 47 + [2] * 1 + [7] * 14 + [0] * 2, [0] * 3 + [1] * 20 + [0] * 4 + [1] * 9 + [2] * 28]
    )
    mask = np.ones(segments.shape, int)
    mask[1, 50] = 0
    tokens = np.where((segments > 0) & mask, random_prompts(64, 64), -100)
    wanted = {"return_entropies": True, "return_hidden_states": True}
    score = partial(token_logprobs, checkpoint.config, **wanted)
    scores = jit(score)(checkpoint.params(), tokens, attention_mask=mask, segment_ids=segments)

    expected = [np.zeros((2, 64, *x.shape[2:])) for x in scores]
    for row, start, end in (0, 0, 47), (0, 47, 48), (0, 48, 64), (1, 0, 36), (1, 36, 64):
        places = start + np.flatnonzero(tokens[row, start:end] >= 0)
        own = tokens[row, places].tolist()
        logprobs = checkpoint.logprobs(own)[:-1]
        expected[0][row, places[1:]] = logprobs[np.arange(len(own) - 1), own[1:]]
        expected[1][row, places[1:]] = -(np.exp(logprobs) * logprobs).sum(axis=1)
        expected[2][row, places] = checkpoint.hidden(own)
    np.testing.assert_allclose(scores.logprobs, expected[0][:, 1:], atol=1e-4)
    np.testing.assert_allclose(scores.entropies, expected[1][:, 1:], atol=1e-4)
    np.testing.assert_allclose(scores.hidden_states, expected[2], atol=1e-4)


FILTERS = [
    {"top_k": 5, "top_p": 1.0, "min_p": 0.0},
    {"top_k": 0, "top_p": 0.9, "min_p": 0.0},
    {"top_k": 100, "top_p": 0.8, "min_p": 0.05},
]


def test_filters_equal_the_samplers(tiny):
    config, params, [prompt] = tiny().config, tiny().params(), random_prompts(9)
    llm = LLM.from_params(config, params, **SMALL)
    for filters in FILTERS:
        sampling = SamplingParams(1.3, 12, seed=0, logprobs=0, logprobs_mode="sampled", **filters)
        [output] = llm.generate([prompt], sampling)
        scores = token_logprobs(
            config, params, prompt + output.token_ids, temperature=1.3, **filters
        )
        np.testing.assert_allclose(scores[8:], output.logprobs, atol=1e-4)


def test_a_dropped_token_is_scored_as_if_kept_and_has_a_gradient(tiny):
    import torch
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    def loss(norm, tokens, weights, filters):
        params = tiny().params() | {NORM: norm}
        scores = token_logprobs(tiny().config, params, tokens, return_entropies=True, **filters)
        return jax.lax.psum(((scores.logprobs + scores.entropies) * weights).sum(), "data"), scores

    # Under `shard_map`, as the manual advises for experts, and with filters that are traced.
    mesh, split, whole = (
        jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)),
        PartitionSpec("data"),
        PartitionSpec(),
    )
    specs = {"in_specs": (whole, split, split, whole), "out_specs": (whole, split)}
    step = jit(jax.grad(jax.shard_map(loss, mesh=mesh, **specs), has_aux=True))
    for filters in FILTERS:
        grad, scores = step(tiny().params()[NORM], TOKENS, WEIGHTS, filters)

        ids = torch.tensor(TOKENS)
        logits = tiny().model(ids).logits[:, :-1].flatten(0, 1)
        left = TopKLogitsWarper(filters["top_k"] or logits.shape[1])(None, logits.detach())
        left = TopPLogitsWarper(filters["top_p"])(None, left)
        dropped = MinPLogitsWarper(filters["min_p"])(None, left).isinf()
        targets = ids[:, 1:].reshape(-1, 1)
        assert dropped.gather(1, targets).any()
        with_target = logits.masked_fill(dropped.scatter(1, targets, False), -1e9)
        logprobs = with_target.log_softmax(1).gather(1, targets).view(2, -1)
        kept = torch.distributions.Categorical(logits=logits.masked_fill(dropped, -1e9))
        entropies = kept.entropy().view(2, -1)
        total = ((logprobs + entropies) * torch.tensor(WEIGHTS)).sum()
        assert_close(scores.logprobs, logprobs.detach().numpy())
        assert_close(scores.entropies, entropies.detach().numpy())
        assert_close(grad, torch.autograd.grad(total, tiny().model.get_parameter(NORM))[0].numpy())
        assert scores.hidden_states is None


@pytest.mark.parametrize("model", [QWEN2_MOE, GLM4_MOE], ids=lambda model: model[0])
def test_replayed_experts_take_their_weights_from_the_router(tiny, model):
    import torch

    checkpoint = tiny(model[0], **model[1])
    config = checkpoint.model.config
    layers, top_k = config.num_hidden_layers, config.num_experts_per_tok
    table = np.random.default_rng(0).random((2, 50, layers, 5)).argsort()[..., :top_k]
    table[0, 10:20] = table[1, ::3, -1] = -1

    def replay(layer, router, inputs, output):
        given = torch.tensor(table[:, :, layer]).flatten(0, 1)
        chosen = torch.where(given < 0, output[2], given)
        logits = inputs[0].reshape(len(given), -1) @ router.weight.T
        if model is QWEN2_MOE:
            return output[0], logits.softmax(1).gather(1, chosen), chosen
        scores = logits.sigmoid().gather(1, chosen)
        return output[0], config.routed_scaling_factor * scores / scores.sum(1, True), chosen

    with on_routers(checkpoint, replay):
        expected_scores, expected = reference(checkpoint)
    assert np.abs(expected_scores - reference(checkpoint)[0]).max() > 0.1

    def loss(params, table):
        tokens = np.pad(TOKENS, ((0, 0), (2, 0)), constant_values=-1)
        given = {"attention_mask": tokens >= 0, "routed_experts": table}
        scores = token_logprobs(checkpoint.config, params, tokens, **given)[:, 2:]
        return (scores * WEIGHTS).sum(), scores

    # Padding may hold anything, and the last token needs no entry.
    padded = jnp.pad(table[:, :-1], ((0, 0), (2, 0), (0, 0), (0, 0)), constant_values=99)
    step = jit(jax.grad(loss, has_aux=True))
    grads, scores = step(checkpoint.params(), padded)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-4)
    assert np.abs(expected[f"model.layers.{layers - 1}.mlp.gate.weight"]).max() > 0.01
    for name, grad in expected.items():
        assert_close(grads[name], grad, name)

    for wrong in (0, 99):  # One expert twice, and none that exists.
        _, scores = step(checkpoint.params(), padded.at[1, 9, -1, :2].set(jnp.array([0, wrong])))
        assert np.isnan(scores).all(axis=1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ([[0, 1]] * 2, r"has shape \(2, 2, 2\): use \(2, 3, 2\) or \(1, 3, 2\)"),
        ([[0.0, 1.0]] * 3, "use integers"),
        ([[0, 1], [0, 0], [3, 3]], r"routed_experts\[0, 2\] is \[3, 3\]: use different"),
        ([[0, 5]] * 3, r"is \[0, 5\]"),
        ([[0, -1]] * 3, r"is \[0, -1\]"),
    ],
)
def test_bad_experts_are_refused(tiny, entry, message):
    checkpoint = tiny(QWEN2_MOE[0], **QWEN2_MOE[1])
    with pytest.raises(ValueError, match=message):
        token_logprobs(checkpoint.config, checkpoint.params(), [1, 2], routed_experts=[entry] * 2)


def test_a_gradient_takes_the_memory_of_a_plain_model(tiny):
    config, params = tiny().config, tiny().params()
    plain = jit(partial(plain_logprobs, config))(params, TOKENS)
    np.testing.assert_allclose(plain, reference(tiny())[0], atol=1e-4)

    config |= {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1280}
    config |= {"num_hidden_layers": 8, "num_attention_heads": 8, "head_dim": 64}
    shapes = llama_shapes(config, jnp.float32), jax.ShapeDtypeStruct((2, 64), jnp.int32)

    def temporaries(score):
        step = jax.jit(jax.grad(lambda params, tokens: score(config, params, tokens).sum()))
        return step.lower(*shapes).compile(FUSED).memory_analysis().temp_size_in_bytes

    assert temporaries(token_logprobs) < 1.25 * temporaries(plain_logprobs)
