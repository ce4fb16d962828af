"""Cases for Gated DeltaNet that every backend must pass, and a recurrence in float64 NumPy."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.gated_delta import (
    DeltaShape,
    DeltaState,
    DeltaWeights,
    Pending,
    Runs,
    commit_delta,
    gated_delta,
    plan_delta,
    plan_verify,
    verify_delta,
)

# Errors as a share of the RMS of the expected values: of one token's output, or of one entry.
TOLERANCE = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}


def recurrence(qkvz, ba, weights, state=None, history=None):
    """One sequence, token by token. Returns its outputs, its last state and its last inputs."""
    qkvz, ba, conv, a_log, dt_bias, norm = (
        np.asarray(x, np.float64)
        for x in (qkvz, ba, weights.conv, weights.a_log, weights.dt_bias, weights.norm)
    )
    key_heads, group, value_dim = qkvz.shape[1], ba.shape[2] // 2, len(norm)
    key_dim = qkvz.shape[2] // 2 - group * value_dim
    if state is None:
        state = np.zeros((key_heads * group, value_dim, key_dim))
        history = np.zeros_like(conv[1:])
    state, history = np.array(state, np.float64), np.array(history, np.float64)

    def sigmoid(x):
        return np.exp(-np.logaddexp(0, -x))

    def unit(x):
        return np.repeat(x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6), group, axis=0)

    outputs = []
    for projected, gates in zip(qkvz, ba, strict=True):
        qkv, z = np.split(projected, [2 * key_dim + group * value_dim], axis=1)
        window = np.vstack([history, qkv.ravel()])
        history, mixed = window[1:], (window * conv).sum(0).reshape(key_heads, -1)
        q, k, v = np.split(mixed * sigmoid(mixed), [key_dim, 2 * key_dim], axis=1)
        q, k, v = unit(q) / np.sqrt(key_dim), unit(k), v.reshape(-1, value_dim)
        b, a, z = gates[:, :group].ravel(), gates[:, group:].ravel(), z.reshape(v.shape)

        state *= np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias))[:, None, None]
        error = v - np.einsum("hvk,hk->hv", state, k)
        state += np.einsum("hv,hk->hvk", sigmoid(b)[:, None] * error, k)
        out = np.einsum("hvk,hk->hv", state, q)
        out /= np.sqrt((out * out).mean(1, keepdims=True) + weights.eps)
        outputs.append((out * norm * z * sigmoid(z)).ravel())
    return np.array(outputs), state, history


def assert_close(actual, expected, tolerance):
    """Compares each item along the first axis by itself, so that one wrong token shows."""
    assert actual.shape == expected.shape
    actual, expected = (np.asarray(x, np.float64).reshape(len(x), -1) for x in (actual, expected))
    error = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert (error <= tolerance).all(), f"item {error.argmax()} is off by {error.max():.2g}"


@dataclass(frozen=True)
class Case:
    query_lens: tuple[int, ...]
    is_decode: bool = False  # Then a length is 1, or 0 for a padding row.
    fresh: tuple[int, ...] = ()  # These rows' entries hold NaN.
    poisoned: tuple[int, ...] = ()  # These rows' tokens are NaN.
    padding: int = 0
    key_heads: int = 1
    group: int = 2
    key_dim: int = 128
    value_dim: int = 128
    conv_width: int = 4
    rates: tuple[float, float] = (0.01, 1)  # The range of exp(a_log) over the heads.
    gate_spread: float = 1  # The standard deviation of a and b.
    repeats: bool = False  # Every token has the same key, and overwrites all that it holds.
    dtype: str = "bfloat16"

    @property
    def channels(self):
        return self.key_heads * (2 * self.key_dim + self.group * self.value_dim)

    def weights(self, rng):
        value_heads = self.key_heads * self.group
        arrays = (
            rng.normal(0, 0.5, (self.conv_width, self.channels)).astype(self.dtype),
            np.log(np.geomspace(*self.rates, value_heads), dtype=np.float32),
            rng.normal(0, 0.5, value_heads).astype(self.dtype),
            rng.normal(1, 0.2, self.value_dim).astype(self.dtype),
        )
        return DeltaWeights(*map(jnp.asarray, arrays), eps=1e-6)

    def tokens(self, rng, count):
        width = 2 * (self.key_dim + self.group * self.value_dim)
        qkvz = rng.normal(size=(count, self.key_heads, width))
        ba = rng.normal(0, self.gate_spread, (count, self.key_heads, 2 * self.group))
        if self.repeats:
            qkvz[..., : 2 * self.key_dim] = np.tile(qkvz[:1, :, : self.key_dim], 2)
            ba[..., : self.group] += 8
        return qkvz.astype(self.dtype), ba.astype(self.dtype)

    def build(self):
        """The arguments of `self.step(backend)`. Whatever must not be read holds NaN."""
        rng, lens = np.random.default_rng(0), np.array(self.query_lens, np.int32)
        rows, entries = len(lens), len(lens) + 3
        entry = np.where(lens > 0, 1 + rng.permutation(entries - 1)[:rows], 0).astype(np.int32)
        is_fresh = np.isin(np.arange(rows), self.fresh)

        qkvz, ba = self.tokens(rng, rows if self.is_decode else lens.sum() + self.padding)
        is_sound = np.zeros(len(qkvz), bool)
        for row, own in self.spans():
            is_sound[own] = row not in self.poisoned
        qkvz[~is_sound] = ba[~is_sound] = np.nan

        heads = self.key_heads * self.group
        recurrent = rng.normal(0, 0.1, (entries, heads, self.value_dim, self.key_dim))
        conv = rng.normal(size=(entries, self.conv_width - 1, self.channels))
        for pool in (recurrent, conv):
            pool[0] = pool[entry[is_fresh]] = np.nan
        state = DeltaState(jnp.asarray(recurrent, jnp.float32), jnp.asarray(conv, self.dtype))
        lens = None if self.is_decode else lens
        return jax.tree.map(
            jnp.asarray, (qkvz, ba, self.weights(rng), state, lens, entry, is_fresh)
        )

    def spans(self):
        """Each live row, with the slice of the batch that holds its tokens."""
        lens = np.array(self.query_lens)
        starts = np.arange(len(lens)) if self.is_decode else np.cumsum(lens) - lens
        return [(row, slice(starts[row], starts[row] + lens[row])) for row in np.flatnonzero(lens)]

    @staticmethod
    def step(backend):
        def step(qkvz, ba, weights, state, query_lens, entry, is_fresh):
            plan = plan_delta(query_lens, entry, is_fresh, tokens=len(qkvz))
            return gated_delta(qkvz, ba, weights, state, plan, backend=backend)

        return step

    def check(self, backend, wrap=jax.jit):
        arguments = self.build()
        out, state = jax.tree.map(np.asarray, wrap(self.step(backend))(*arguments))
        qkvz, ba, _, old, _, entry, is_fresh = jax.tree.map(np.asarray, arguments)
        assert out.dtype == qkvz.dtype

        is_padding = np.ones(len(out), bool)
        for row, own in self.spans():
            is_padding[own] = False
            if row in self.poisoned:
                continue
            before = () if is_fresh[row] else (pool[entry[row]] for pool in old)
            expected, recurrent, conv = recurrence(qkvz[own], ba[own], arguments[2], *before)
            assert_close(out[own], expected, TOLERANCE[self.dtype])
            # One step of the recurrence is all float32, since its errors would add up.
            tolerance = TOLERANCE["float32" if len(expected) == 1 else self.dtype]
            assert_close(state.recurrent[entry[row]], recurrent, tolerance)
            np.testing.assert_array_equal(state.conv[entry[row]].astype(np.float64), conv)
        assert not out[is_padding].astype(np.float32).any()
        unnamed = np.setdiff1d(np.arange(1, len(old.conv)), entry)
        for new_pool, old_pool in zip(state, old, strict=True):
            assert new_pool[unnamed].tobytes() == old_pool[unnamed].tobytes()


CASES = {
    "decode": Case((1, 0, 1, 1, 1, 0), is_decode=True, fresh=(2,), poisoned=(3,), key_heads=2),
    "decode, one row": Case((1,), is_decode=True, group=3, dtype="float16"),
    "chunk boundaries": Case((63, 64, 65, 129), fresh=(2,), group=1),
    "shorter than the convolution": Case((2, 3, 1, 2, 4, 1, 3), fresh=(3, 5, 6), group=1),
    "mixed": Case((1, 70, 0, 1, 9, 1, 0), fresh=(0, 4), padding=14, key_heads=2),
    "NaN in other rows": Case((5, 66, 1, 1, 7, 3), poisoned=(1, 3, 5), padding=3, group=1),
    "only padding": Case((0, 0), padding=16),
    "one token": Case((0, 1), group=4),
    "strong decay": Case((100, 1), rates=(16, 300), gate_spread=8),
    "weak decay": Case((200, 1), rates=(1e-6, 1e-3), dtype="float16"),
    "repeated keys": Case((140,), rates=(1e-6, 1e-2), repeats=True, group=3),
}


def check_drift(case, backend, *, calls, length):
    """Take one row through `calls` steps of `length` tokens each, where errors could add up."""
    rng = np.random.default_rng(0)
    weights, (qkvz, ba) = case.weights(rng), case.tokens(rng, calls * length)
    _, _, _, state, _, entry, _ = replace(case, query_lens=(length,), fresh=(0,)).build()
    query_lens = None if length == 1 else jnp.array([length])

    def step(state, inputs):
        qkvz, ba, is_fresh = inputs
        return case.step(backend)(qkvz, ba, weights, state, query_lens, entry, is_fresh[None])[::-1]

    by_call = [x.reshape(calls, length, *x.shape[1:]) for x in (qkvz, ba)]
    state, out = jax.lax.scan(step, state, (*by_call, np.arange(calls) == 0))
    expected, recurrent, _ = recurrence(qkvz, ba, weights)
    assert_close(out.reshape(expected.shape), expected, TOLERANCE[case.dtype])
    tolerance = TOLERANCE["float32" if length == 1 else case.dtype]
    assert_close(state.recurrent[entry[0]], recurrent, tolerance)


@dataclass(frozen=True)
class Drafts:
    """Passes that verify drafts, and then the commit. Each gives every row its tokens, and how many
    of them are accepted. The `case` has the shapes, and says which rows are fresh or poisoned."""

    passes: tuple[tuple[tuple[int, int], ...], ...]
    case: Case = Case(())
    spoils_last: bool = False  # Whether a row's last token is NaN, if it is rejected.

    def build(self):
        """The arguments of `self.burst(backend)`. Whatever must not be read holds NaN."""
        lens, accepted = np.moveaxis(np.array(self.passes, np.int32), 2, 0)
        (passes, rows), width, case = lens.shape, int(lens.max()), self.case
        whole = replace(case, query_lens=tuple(lens.sum(axis=0)))
        *_, weights, state, _, entry, is_fresh = whole.build()
        tokens = case.tokens(np.random.default_rng(1), passes * (rows * width + case.padding))
        qkvz, ba = (x.reshape(passes, -1, *x.shape[1:]) for x in tokens)
        is_sound = np.zeros(qkvz.shape[:2], bool)
        for number, row, own, kept in self.spans():
            is_sound[number, own] = row not in case.poisoned
            is_sound[number, own[-1]] &= kept == len(own) or not self.spoils_last
        qkvz[~is_sound] = ba[~is_sound] = np.nan
        pending = Pending.zeros(rows, width, DeltaShape.of(qkvz[0], ba[0], weights), case.dtype)
        pending = jax.tree.map(lambda x: x * np.nan, pending)
        is_fresh = is_fresh & (np.cumsum(lens, axis=0) == lens)
        return jax.tree.map(
            jnp.asarray, (weights, state, pending, entry, (qkvz, ba, lens, is_fresh, accepted))
        )

    def spans(self):
        """For each pass and each row in it: the indexes of its tokens, and the accepted count."""
        for number, rows in enumerate(self.passes):
            ends = np.cumsum([length for length, _ in rows])
            for row, (length, kept) in enumerate(rows):
                if length:
                    yield number, row, np.arange(ends[row] - length, ends[row]), kept

    @staticmethod
    def burst(backend):
        def burst(weights, state, pending, entry, passes):
            def verify(carry, inputs):
                (state, pending, previous), (qkvz, ba, lens, is_fresh, accepted) = carry, inputs
                runs = Runs(jnp.cumsum(lens) - lens, lens, entry, is_fresh)
                plan = plan_verify(runs, previous, tokens=len(qkvz))
                out, *kept = verify_delta(qkvz, ba, weights, state, pending, plan, backend=backend)
                return (*kept, accepted), out

            first = state, pending, jnp.zeros_like(entry)
            (state, pending, accepted), out = jax.lax.scan(verify, first, passes)
            return out, commit_delta(weights, state, pending, entry, accepted, backend=backend)

        return burst

    def check(self, backend):
        arguments = self.build()
        out, state = jax.tree.map(np.asarray, jax.jit(self.burst(backend))(*arguments))
        _, old, _, entry, (qkvz, ba, *_) = jax.tree.map(np.asarray, arguments)
        weights, case = arguments[0], self.case
        assert out.dtype == qkvz.dtype

        is_padding, contents = np.ones(out.shape[:2], bool), {}
        for number, row, own, kept in self.spans():
            is_padding[number, own] = False
            if row in case.poisoned:
                continue
            first = () if row in case.fresh else [pool[entry[row]] for pool in old]
            before, sound = contents.get(row, first), own[: max(kept, len(own) - self.spoils_last)]
            inputs = qkvz[number, sound], ba[number, sound]
            expected, *_ = recurrence(*inputs, weights, *before)
            assert_close(out[number, sound], expected, TOLERANCE[case.dtype])
            contents[row] = recurrence(*(x[:kept] for x in inputs), weights, *before)[1:]
        for row, (recurrent, conv) in contents.items():
            assert_close(state.recurrent[entry[row]], recurrent, TOLERANCE["float32"])
            np.testing.assert_array_equal(state.conv[entry[row]].astype(np.float64), conv)
        assert not out[is_padding].astype(np.float32).any()
        unnamed = np.setdiff1d(np.arange(1, len(old.conv)), entry)
        for new_pool, old_pool in zip(state, old, strict=True):
            assert new_pool[unnamed].tobytes() == old_pool[unnamed].tobytes()


DRAFTS = {
    "every count": Drafts(
        (((5, 1), (5, 2), (5, 3), (5, 4), (5, 5)), ((5, 5), (5, 4), (5, 1), (5, 3), (5, 2))),
        Case((), fresh=(1,), group=1),
        spoils_last=True,
    ),
    # Row 1 is padding, row 2 ends early, and row 3 sits a pass out.
    "ragged": Drafts(
        (
            ((1, 1), (0, 0), (3, 2), (2, 2)),
            ((3, 3), (0, 0), (0, 0), (0, 0)),
            ((2, 1), (0, 0), (0, 0), (1, 1)),
        ),
        Case((), fresh=(0,), padding=1, key_heads=2),
    ),
    "NaN in another row": Drafts(
        (((1, 1), (2, 2), (2, 1)),), Case((), poisoned=(1,), group=3, dtype="float16")
    ),
    "wide, with strong decay": Drafts(
        (((9, 8),), ((9, 6),)), Case((), group=1, rates=(16, 300), gate_spread=8)
    ),
}
