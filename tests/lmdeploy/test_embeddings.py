import re

import jax.numpy as jnp
import numpy as np
import pytest

from jaxmind import SessionParam, Status
from tests.support.checkpoints import random_prompts
from tests.support.turbomind import PATIENCE, later, run, send

[PROMPT, MORE] = random_prompts(37, 6, seed=4)
ROWS = np.random.default_rng(0).normal(0, 0.3, (40, 48)).astype(np.float32)


def patch(rows, *ranges):
    return {"input_embeddings": rows, "input_embedding_ranges": np.array(ranges, np.int32)}


def assert_patched(tiny, output, input_embeds):
    expected = tiny().patched_logits(output.tokens[:-1], input_embeds)[
        -len(output.tensors["logits"]) :
    ]
    np.testing.assert_allclose(output.tensors["logits"], expected, atol=2e-4)


def test_ranges_are_patched_across_chunks_and_beside_other_requests(engine, tiny):
    _, neighbour = send(engine, MORE, 20)
    tensors = patch(ROWS, [0, 2], [2, 3], [5, 5], [9, 30], [35, 37])
    output = run(engine, PROMPT, 4, tensors=tensors, output_logits="all")
    assert_patched(tiny, output, {0: ROWS[:3], 9: ROWS[3:24], 35: ROWS[24:26]})
    neighbour.wait(PATIENCE)
    assert neighbour.tensors["output_ids"].tolist() == MORE + tiny().greedy(MORE, 20)


def test_a_patched_last_token_alone_in_its_step_is_no_plain_decode(engine, tiny):
    output = run(engine, [5], 8, tensors=patch(ROWS, [0, 1]))
    expected = tiny().patched_logits(output.tokens[:-1], {0: ROWS[:1]}).argmax(axis=1)
    assert output.tokens[1:] == expected.tolist() != tiny().greedy([5], 8)


def test_lists_torch_and_other_floats(engine, tiny):
    import torch

    rows = ROWS.astype(jnp.bfloat16)
    parts = [torch.tensor(ROWS[:2], requires_grad=True).bfloat16(), jnp.asarray(rows[2:5])]
    tensors = {"input_embeddings": parts, "input_embedding_ranges": [(1, 3), (4, 7)]}
    output = run(engine, torch.tensor(PROMPT), 2, tensors=tensors, output_logits="generation")
    rows = rows.astype(np.float32)
    assert_patched(tiny, output, {1: rows[:2], 4: rows[2:5]})


def test_a_session_keeps_its_own_copy_and_trims_it_on_rewind(engine, tiny):
    def turn(ids, session, tensors=()):
        return run(engine, ids, 3, session, tensors=tensors, output_logits="generation")

    def evict():
        for i, prompt in enumerate(random_prompts(128, 128, 128, 128)):
            run(engine, prompt, 1, SessionParam(10 + i))
        for i in range(4):
            engine.create_request().end(10 + i)

    scratch = ROWS.copy()
    turn(PROMPT, SessionParam(1), patch(scratch, [3, 20], [30, 33]))
    scratch[:] = 0
    evict()
    second = turn(MORE, later(1), patch(ROWS[30:], [1, 4]))
    assert second.metrics.cached_tokens == 0
    assert_patched(tiny, second, {3: ROWS[:17], 30: ROWS[17:20], 41: ROWS[30:33]})
    assert_patched(tiny, turn(PROMPT, later(1, 10)), {3: ROWS[:7]})
    evict()
    assert_patched(tiny, turn(MORE, later(1)), {3: ROWS[:7]})


def test_equal_placeholders_never_share_kv(caching_engine, tiny):
    variants = [{}, {2: ROWS[:5]}, {2: ROWS[5:10]}, {}]
    for _ in range(2):  # Running side by side, and then from the cache.
        outputs = [
            send(caching_engine, PROMPT, 9, tensors=patch(v[2], [2, 7]) if v else {})[1]
            for v in variants
        ]
        for output, input_embeds in zip(outputs, variants, strict=True):
            tokens = output.tensors["output_ids"][: output.wait(PATIENCE).seq_len].tolist()
            expected = tiny().patched_logits(tokens[:-1], input_embeds)[36:].argmax(axis=1)
            assert tokens[37:] == expected.tolist()
            assert not (input_embeds and output.metrics.cached_tokens)
    assert outputs[0].metrics.cached_tokens == 32


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (patch(ROWS[0], [0, 1]), r"floats, \[k, 48\], not float32, \[48\]"),
        (patch(ROWS[:, :47], [0, 1]), r"\[40, 47\]"),
        (patch(ROWS.astype(int), [0, 1]), "not int64"),
        (patch("rows", [0, 1]), "floats"),
        (patch(ROWS * np.nan, [0, 1]), "not finite"),
        (patch(ROWS, 0, 1), r"\[n, 2\]"),
        (patch(ROWS, [0, 1, 2]), r"\[n, 2\]"),
        (patch(ROWS, [-1, 2]), r"\[-1, 2\)"),
        (patch(ROWS, [0, 3], [2, 4]), r"\[2, 4\)"),
        (patch(ROWS, [4, 2]), r"\[4, 2\)"),
        (patch(ROWS, [30, 38]), "37 tokens"),
        (patch(ROWS[:3], [0, 2], [5, 7]), "need 4 rows.*has 3"),
        (patch([ROWS], [0, 2], [5, 7]), "1 matrices for 2 ranges"),
        (patch(None, [0, 1]), "need input_embeddings"),
        ({"input_embeddings": ROWS, "input_embedding_ranges": [[0.0, 1.0]]}, "integers"),
    ],
)
def test_bad_embeddings_are_invalid(engine, tensors, message):
    state = send(engine, PROMPT, 1, SessionParam(1), tensors=tensors)[1].wait(0)
    assert state.status == Status.INVALID
    assert re.search(message, state.message)


def test_embeddings_need_ranges_which_may_be_none_at_all(engine, tiny):
    state = send(engine, MORE, 1, tensors={"input_embeddings": ROWS})[1].wait(0)
    assert state.status == Status.INVALID and "need input_embedding_ranges" in state.message
    tensors = patch(ROWS) | {"input_embedding_ranges": []}
    assert run(engine, MORE, tensors=tensors).tokens == MORE + tiny().greedy(MORE, 6)
