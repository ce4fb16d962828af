"""Dynamic NTK and LogN past the trained length. The reference is transformers' plain Llama, given
the base and the query scale that TurboMind's formulas call for."""

import copy
import math

import numpy as np
import pytest

from jaxmind import SessionParam
from tests.support.checkpoints import PHI3, random_prompts
from tests.support.turbomind import later, run, start

pytestmark = pytest.mark.cpu_defaults

TRAINED, THETA, DIM = 24, 10000.0, 16
[PROMPT, MORE] = random_prompts(60, 9, seed=7)


def reference(checkpoint, tokens, *, factor=0, admitted=0, logn=False):
    import torch

    base = THETA
    if factor > 1 and admitted > TRAINED:
        base *= (factor * admitted / TRAINED - (factor - 1)) ** (DIM / (DIM - 2))
    changed = copy.deepcopy(checkpoint)
    changed.model.model.rotary_emb.inv_freq = base ** -(torch.arange(0, DIM, 2) / DIM)
    if logn:
        # Rotation is linear, so scaling before it is the same as scaling after.
        scales = [math.log(p, TRAINED) if p > TRAINED else 1.0 for p in range(len(tokens))]
        for layer in changed.model.model.layers:
            layer.self_attn.q_proj.register_forward_hook(
                lambda _, __, q: q * torch.tensor(scales)[:, None]
            )
    return changed.logits(tokens)


def assert_follows(checkpoint, output, **formulas):
    logits, tokens = output.tensors["logits"], output.tokens[:-1]
    expected = reference(checkpoint, tokens, **formulas)[-len(logits) :]
    np.testing.assert_allclose(logits, expected, atol=3e-4)
    return abs(expected - checkpoint.logits(tokens)[-len(logits) :]).max()


@pytest.fixture(scope="module")
def short(tiny, tmp_path_factory):
    """Its own scaling is there for rope_scaling_factor to replace."""
    linear = {"rope_type": "linear", "factor": 8.0, "rope_theta": THETA}
    folder = tmp_path_factory.mktemp("short")
    return tiny().copy(folder, max_position_embeddings=TRAINED, rope_parameters=linear)


def test_the_base_is_fixed_at_admission_and_kv_never_crosses_bases(tiny, short):
    with start(short, rope_scaling_factor=2.5, enable_prefix_caching=True) as engine:

        def turn(ids, count, admitted, session=None):
            output = run(engine, ids, count, session, output_logits="generation")
            effect = assert_follows(tiny(), output, factor=2.5, admitted=admitted)
            assert (effect > 0.01) == (admitted > TRAINED)
            return output.metrics.cached_tokens

        assert turn(PROMPT[:24], 20, admitted=24) == 0
        assert turn(PROMPT[:20], 3, admitted=20) == 16
        assert turn(PROMPT, 10, admitted=60, session=SessionParam(1)) == 0
        assert turn(PROMPT[:50], 3, admitted=50) == 0
        assert turn(PROMPT, 3, admitted=60) == 48
        assert turn(MORE, 3, admitted=79, session=later(1)) == 0
        assert turn(MORE[:4], 3, admitted=79, session=later(1, 75)) == 75


def test_logn_with_a_factor_that_stretches_nothing(tiny, short):
    with start(short, rope_scaling_factor=1.0, use_logn_attn=True) as engine:
        output = run(engine, PROMPT, 8, output_logits="all")
        assert assert_follows(tiny(), output, logn=True) > 0.01
        assert run(engine, PROMPT, 8).tokens == output.tokens


def test_a_request_goes_on_through_longropes_switch(tiny):
    checkpoint = tiny(PHI3[0], **PHI3[1])
    with start(checkpoint.folder) as engine:
        assert run(engine, PROMPT[:40], 12).tokens[40:] == checkpoint.greedy(PROMPT[:40], 12)
