"""The sampler against sorting, counting and transformers' own logits processors."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.extend.core import subjaxprs

from jaxmind.sampling.blocks import largest
from jaxmind.sampling.constraints import Bias, Constraints, constrain, count_tokens
from jaxmind.sampling.filters import find_floor, truncate
from jaxmind.sampling.gumbel import FAILED
from jaxmind.sampling.logprobs import _in_one_pass, _in_three_passes
from jaxmind.sampling.sampler import sample
from jaxmind.sampling.settings import GREEDY, RAW_LOGPROBS, SAMPLED_LOGPROBS, Settings
from tests.support.plugin import OPTIMISED

VOCAB = 300


def settings(rows, **values):
    merged = GREEDY._replace(temperature=1.0, vocab=VOCAB)._replace(**values)
    kinds = [np.float32 if isinstance(default, float) else np.int32 for default in GREEDY]
    return Settings(
        *(np.broadcast_to(v, rows).astype(k) for v, k in zip(merged, kinds, strict=True))
    )


@partial(jax.jit, compiler_options=OPTIMISED)
def draw(logits, settings, position):
    return sample(logits, settings, position, lambda x: x, top=20)


def random_logits(rows, vocab=VOCAB):
    return np.random.default_rng(0).normal(0, 3, (rows, vocab)).astype(np.float32)


@pytest.mark.parametrize("vocab", [VOCAB, 20001])
def test_filters_keep_what_transformers_keeps(vocab):
    import torch
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    grid = [
        (k, p, m) for k in (0, 1, 7, 64, 65, 299) for p in (1e-9, 0.3, 0.9, 1) for m in (0, 0.05, 1)
    ]
    logits = (
        random_logits(len(grid), vocab)
        + np.resize(np.float32([0, -50, 50, 0, -3]), len(grid))[:, None]
    )
    logits[::2, 100:200] = -np.inf
    k, p, m = np.float32(grid).T
    ours = truncate(logits, jax.jit(find_floor)(logits, k.astype(np.int32), p, m))
    for row, (k, p, m) in enumerate(grid):
        theirs = torch.tensor(logits[row : row + 1])
        for wanted, warper in (
            (k, TopKLogitsWarper),
            (p < 1 and p, TopPLogitsWarper),
            (m, MinPLogitsWarper),
        ):
            theirs = warper(wanted)(None, theirs) if wanted else theirs
        np.testing.assert_array_equal(ours[row], theirs[0], err_msg=str(grid[row]))


@pytest.mark.parametrize("varied", ["key_low", "position"])
def test_draws_follow_the_softmax(varied):
    rows, logits = 20000, random_logits(1)[0] / 3
    keys = np.arange(rows) * (varied == "key_low")
    positions = np.arange(rows, dtype=np.int32) * (varied == "position")
    tokens, _ = draw(
        np.tile(logits, (rows, 1)), settings(rows, temperature=1.5, key_low=keys), positions
    )
    expected = rows * np.exp(logits / 1.5) / np.exp(logits / 1.5).sum()
    chi_square = ((np.bincount(tokens, minlength=VOCAB) - expected) ** 2 / expected).sum()
    assert chi_square < 400  # The 99.99th percentile at 299 degrees of freedom.


def test_greedy_takes_the_first_of_equals_and_padding_is_never_drawn():
    logits = np.zeros((4, VOCAB), np.float32)
    logits[:, [140, 150, 260]], logits[:, 290:] = 1, 99
    tokens, _ = draw(logits, settings(4, temperature=[0, 0, 1e5, 1], vocab=290), np.arange(4))
    assert tokens[:2].tolist() == [140, 140]
    assert tokens.max() < 290


@pytest.mark.parametrize("filters", [{}, {"top_k": 3, "top_p": 0.5}, {"temperature": 0}])
def test_a_row_that_is_not_finite_fails_alone(filters):
    logits = random_logits(4)
    logits[0, 7], logits[1, 200], logits[2] = np.nan, np.inf, -np.inf
    tokens, _ = draw(logits, settings(4, **filters), np.arange(4))
    assert (tokens == FAILED).tolist() == [True, True, True, False]


def test_raw_and_sampled_logprobs():
    logits = random_logits(4)
    modes = [RAW_LOGPROBS, RAW_LOGPROBS, SAMPLED_LOGPROBS, SAMPLED_LOGPROBS]
    tokens, got = draw(
        logits,
        settings(4, temperature=[0, 2, 2, 0], top_k=3, logprobs=modes, top_logprobs=1),
        np.arange(4),
    )
    order = np.argsort(-logits, axis=1)
    for row, scores in enumerate([logits[0], logits[1], logits[2, order[2, :3]] / 2, np.zeros(1)]):
        best = np.sort(scores - np.logaddexp.reduce(scores))[::-1][:20]
        np.testing.assert_allclose(got.top_values[row, : len(best)], best, atol=1e-5)
        assert np.isneginf(got.top_values[row, len(best) :]).all()
        assert got.top_tokens[row, : len(best)].tolist() == order[row, : len(best)].tolist()
        assert got.chosen[row] == pytest.approx(
            best[order[row].tolist().index(tokens[row])], abs=1e-5
        )


@pytest.mark.parametrize("filters", [{}, {"top_k": 3}])
def test_a_logprob_alone_computes_no_alternatives_and_changes_no_draw(filters):
    logits, rows = random_logits(4), np.arange(4)
    tokens, got = draw(logits, settings(4, temperature=2, logprobs=RAW_LOGPROBS, **filters), rows)
    expected = logits[rows, tokens] - np.logaddexp.reduce(logits, axis=1)
    np.testing.assert_allclose(got.chosen, expected, atol=1e-5)
    assert not got.top_tokens.any()
    assert (tokens == draw(logits, settings(4, temperature=2, **filters), rows)[0]).all()


@pytest.mark.parametrize("softmax_of", [_in_one_pass, _in_three_passes])
def test_a_softmax_bears_extreme_logits(softmax_of):
    logits = random_logits(7, 5001)
    logits[1] *= 1000
    logits[2, :4000], logits[3, [70, 4000]], logits[4] = -np.inf, 99, logits[4] - 500
    logits[5, 9], logits[6, 9] = np.nan, np.inf
    softmax, sound = jax.jit(softmax_of)(logits), logits[:5].astype(float)
    got = softmax.logprobs(logits)
    expected = sound - np.logaddexp.reduce(sound, axis=1, keepdims=True)
    np.testing.assert_allclose(got[:5], expected, rtol=1e-6, atol=1e-5)
    assert softmax.likeliest[:5].tolist() == sound.argmax(axis=1).tolist()
    assert np.isnan(got[5:]).all()


def test_nothing_sorts_the_vocabulary():
    vocab = 151936
    jaxpr = jax.make_jaxpr(draw.__wrapped__)(random_logits(2, vocab), settings(2), np.arange(2))
    sorts = [e for e in equations(jaxpr.jaxpr) if e.primitive.name in ("sort", "top_k")]
    assert 0 < max(e.invars[0].aval.shape[1] for e in sorts) <= 2048


def equations(jaxpr):
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def test_a_tie_that_outlasts_the_shortlist_is_kept_whole():
    logits = np.zeros((2, VOCAB), np.float32)
    logits[:, :100], logits[:, 7] = 1, 2
    floor = find_floor(logits, np.int32([5, 0]), np.float32([0.9, 0.5]), np.zeros(2, np.float32))
    assert floor.tolist() == [[1], [1]]


def test_largest_agrees_with_sorting():
    logits = random_logits(3, 20001)
    values, tokens = jax.jit(largest, static_argnums=1)(logits, 64)
    np.testing.assert_array_equal(tokens, np.argsort(-logits, axis=1)[:, :64])
    np.testing.assert_array_equal(values, -np.sort(-logits, axis=1)[:, :64])


def test_constraints():
    tables = Constraints.build(
        10,
        [Bias(0, 5.0), Bias(1, -np.inf, until=6), Bias(2, -np.inf, until=5)],
        [[4, 4, 6], [3, 4, 4, 7], [8, 9]],
    )
    # The prompt is 5 3 3, the output so far is 4 4, and the 8s are stale.
    counts = jax.jit(count_tokens, static_argnums=3)(np.int32([5, 3, 3, 4, 4, 8, 8]), 5, 3, 10)
    logits = np.float32([[1, 1, 1, -2, 4, 6, 1, 1, 1, 1]] * 2)
    penalties = {"repetition_penalty": 2, "frequency_penalty": 0.25, "presence_penalty": 1}
    both = jax.tree.map(lambda x: np.stack([x, x]), tables)
    got = jax.jit(constrain)(
        logits,
        settings(2, prompt_len=3, constrained=[1, 0], **penalties),
        both,
        np.stack([counts] * 2),
        np.int32([[-1] * 13 + [4, 4]] * 2),
        np.int32([5, 5]),
    )
    assert got[0].tolist() == [6, -np.inf, 1, -4, 4 / 2 - 2 * 0.25 - 1, 3, -np.inf, 1, 1, 1]
    assert got[1].tolist() == logits[1].tolist()
