from dataclasses import replace

import jax
import numpy as np
import pytest

from pallas_kernels.gated_delta import (
    CHUNK,
    DeltaShape,
    gated_delta_sequences,
    plan_delta,
    state_shapes,
)
from tests.support.delta import (
    CASES,
    DRAFTS,
    TOLERANCE,
    Case,
    assert_close,
    check_drift,
    recurrence,
)


def small(case, **changes):
    return replace(case, **{"key_dim": 16, "value_dim": 8, "dtype": "float32", **changes})


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_xla(case):
    small(case).check("xla")


def test_xla_in_16_bits_and_several_rows_at_once_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("pallas_kernels.gated_delta.xla._CPU_SINGLES", 4)
    Case((1, 1, 3, 1, 0, 1, 1), fresh=(1,), poisoned=(3,), padding=2, conv_width=2).check("xla")


def test_xla_does_not_drift():
    check_drift(small(CASES["weak decay"]), "xla", calls=2000, length=1)


@pytest.mark.fused
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_xla_memory_follows_neither_the_pool_nor_the_rows(dtype):
    case = small(Case((70,) + (1,) * 200), key_dim=64, value_dim=64, dtype=dtype)
    qkvz, ba, weights, _, *rows = case.build()
    state = state_shapes(10_000, DeltaShape.of(qkvz, ba, weights), dtype, "cpu")
    step = jax.jit(case.step("xla"), donate_argnums=3)
    memory = step.lower(qkvz, ba, weights, state, *rows).compile().memory_analysis()
    state_of_all_rows = 200 * 2 * 64 * 64 * 4
    assert memory.temp_size_in_bytes < state_of_all_rows / 3


@pytest.mark.parametrize("drafts", DRAFTS.values(), ids=DRAFTS)
def test_xla_takes_in_only_the_accepted_drafts(drafts):
    replace(drafts, case=small(drafts.case)).check("xla")


def test_xla_verifies_in_16_bits_and_several_rows_at_once_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("pallas_kernels.gated_delta.xla._CPU_SINGLES", 3)
    drafts = DRAFTS["ragged"]
    replace(drafts, case=small(drafts.case, dtype="bfloat16", conv_width=2)).check("xla")


@pytest.mark.fused
def test_xla_verifies_without_copying_the_pools():
    drafts = replace(DRAFTS["ragged"], case=small(Case(()), dtype="bfloat16"))
    weights, _, *rest = drafts.build()
    qkvz, ba, *_ = rest[-1]
    state = state_shapes(10_000, DeltaShape.of(qkvz[0], ba[0], weights), "bfloat16", "cpu")
    burst = jax.jit(drafts.burst("xla"), donate_argnums=1)
    memory = burst.lower(weights, state, *rest).compile().memory_analysis()
    assert memory.temp_size_in_bytes < state.conv.size / 10


@pytest.mark.parametrize("tokens", [5, 200])
def test_a_plan_covers_each_live_token_once(tokens):
    plan_for = jax.jit(plan_delta, static_argnames="tokens")
    rng = np.random.default_rng(tokens)
    # These need the most chunks, and the most long rows.
    extremes = [[65, 65] + [2] * 7] if tokens == 200 else [[2, 0, 3] + [0] * 6]
    draws = [rng.multinomial(rng.integers(tokens + 1), rng.dirichlet([0.4] * 9)) for _ in range(50)]
    for number, lens in enumerate(np.int32(extremes + draws)):
        entry = np.arange(1, 10, dtype=np.int32) * (np.arange(9) != number - 1)
        plan = jax.device_get(plan_for(lens, entry, entry % 2 == 0, tokens=tokens))
        expected = np.pad(np.repeat(entry, lens), (0, tokens - lens.sum()))
        np.testing.assert_array_equal(plan.is_live, expected > 0)
        assert plan.singles.length.max() <= 1 and plan.chunks.length.max() <= CHUNK
        for runs in (plan.chunks, plan.long_rows):
            covered = np.zeros(tokens, int)
            for start, length, own, _ in np.vstack([np.c_[plan.singles], np.c_[runs]]):
                covered[start : start + length] += own
            np.testing.assert_array_equal(covered, expected)


def test_shapes_are_checked_at_the_door():
    qkvz, ba, *rest = small(Case((3,))).build()
    with pytest.raises(AssertionError, match="Chex"):
        Case.step("xla")(qkvz[..., 2:], ba, *rest)


def sequences(case, seqs, seq_len):
    rng = np.random.default_rng(0)
    qkvz, ba = (x.reshape(seqs, seq_len, *x.shape[1:]) for x in case.tokens(rng, seqs * seq_len))
    return qkvz, ba, case.weights(rng)


def segment_by_segment(qkvz, ba, weights, segment_ids):
    outputs = []
    for seq, ids in enumerate(segment_ids):
        cuts = np.flatnonzero(np.diff(ids)) + 1
        for own in zip(np.split(qkvz[seq], cuts), np.split(ba[seq], cuts), strict=True):
            outputs.append(recurrence(*own, weights)[0])
    return np.concatenate(outputs)


@pytest.mark.parametrize(("seq_len", "dtype"), [(2, "bfloat16"), (600, "float32")])
def test_whole_sequences(seq_len, dtype):
    operands = sequences(small(CASES["mixed"], dtype=dtype), 2, seq_len)
    out = jax.jit(gated_delta_sequences)(*operands)
    assert out.dtype == dtype
    expected = segment_by_segment(*operands, np.zeros((2, seq_len)))
    assert_close(out.reshape(expected.shape), expected, TOLERANCE[dtype])


@jax.jit
def output_and_gradients(operands, segment_ids, cotangent):
    out, pull_back = jax.vjp(lambda *x: gated_delta_sequences(*x, segment_ids), *operands)
    return out, pull_back(cotangent)


@pytest.mark.parametrize("name", ["mixed", "strong decay", "repeated keys"])
def test_packed_sequences_and_their_gradients(name):
    # Boundaries at a chunk's edge, at a block's, and closer together than the convolution is wide.
    ids = np.stack([np.repeat([3, 1, 3, 2, 0], [62, 2, 127, 1, 78]), np.repeat([5, 6], [190, 80])])
    operands = sequences(small(CASES[name], key_heads=1, group=2), *ids.shape)
    rng = np.random.default_rng(1)
    cotangent = rng.standard_normal((*ids.shape, 16), np.float32)
    out, gradients = output_and_gradients(operands, ids, cotangent)
    expected = segment_by_segment(*operands, ids)
    assert_close(out.reshape(expected.shape), expected, TOLERANCE["float32"])

    # Each operand's slope along a random direction, against a central difference in float64.
    leaves, tree = jax.tree.flatten(jax.tree.map(lambda x: np.array(x, np.float64), operands))
    for index, gradient in enumerate(jax.tree.leaves(gradients)):
        direction, losses = rng.normal(size=gradient.shape), []
        for step in (1e-6, -1e-6):
            moved = [x + step * direction if i == index else x for i, x in enumerate(leaves)]
            losses.append(np.vdot(segment_by_segment(*tree.unflatten(moved), ids), cotangent))
        error = np.vdot(gradient, direction) - (losses[0] - losses[1]) / 2e-6
        assert abs(error) < 1e-3 * np.linalg.norm(gradient), index
