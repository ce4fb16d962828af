from functools import partial

import jax
import numpy as np
import pytest

from jaxmind.sampling.suffix import MAX_SOURCES, propose

SLOTS, MAX_LEN = 12, 40


def proposer(**sizes):
    jitted = jax.jit(partial(propose, **sizes))

    def run(texts, group, slots):
        history = np.full((SLOTS, MAX_LEN), 1, np.int32)  # Stale tokens, which would match.
        lengths = np.zeros(SLOTS, np.int32)
        for slot, text in enumerate(texts):
            history[slot, : len(text)], lengths[slot] = text, len(text)
        if group is not None:
            group = np.array([*group, *[-1] * (SLOTS - len(group))], np.int32)
        drafts, counts = map(np.asarray, jitted(history, lengths, group, np.int32(slots)))
        assert not any(row[count:].any() for row, count in zip(drafts, counts, strict=True))
        return [row[:count].tolist() for row, count in zip(drafts, counts, strict=True)]

    return run


def search(own, siblings, num_drafts, min_match, max_match):
    """Tries the longest suffix first, on lists."""
    for size in range(min(max_match, len(own)), min_match - 1, -1):
        found = []
        for text in (own, *siblings):
            for end in range(len(text) - 1, size - 1, -1):
                if text[end - size : end] == own[-size:]:
                    found.append((text[end:] * (num_drafts if text is own else 1))[:num_drafts])
        if found:
            return max(found, key=len)
    return []


def test_examples():
    draft = proposer(num_drafts=4, min_match=2, max_match=8)
    edit, cycle, new = [5, 6, 7, 8, 9, 2, 3, 5, 6], [4, 7, 8, 7, 8], [1, 2, 3, 2]
    assert draft([edit, cycle, new], None, [0, 1, 2]) == [[7, 8, 9, 2], [7, 8, 7, 8], []]

    behind, ahead = [9, 3, 4], [9, 2, 3, 4, 5, 6]
    assert draft([behind, ahead], [0, 0], [0, 1, SLOTS]) == [[5, 6], [], []]
    assert draft([behind, ahead], [0, 1], [0, 1, SLOTS]) == [[], [], []]
    assert draft([behind, ahead], [-1, -1], [0, 1, SLOTS]) == [[], [], []]


@pytest.mark.parametrize(("sizes", "has_groups"), [((4, 1, 6), True), ((3, 2, 3), False)])
def test_agrees_with_a_plain_search(sizes, has_groups):
    draft = proposer(**dict(zip(("num_drafts", "min_match", "max_match"), sizes, strict=True)))
    rng = np.random.default_rng(0)
    for _ in range(100):
        lengths, vocab = rng.integers(0, MAX_LEN + 1, SLOTS), rng.integers(2, 12)
        texts = [rng.integers(0, vocab, length).tolist() for length in lengths]
        group = rng.choice([-1, 0, 1], SLOTS, p=[0.1, 0.7, 0.2]) if has_groups else None
        expected = []
        for slot, own in enumerate(texts):
            others = range(SLOTS) if has_groups and group[slot] >= 0 else ()
            siblings = [texts[i] for i in others if i != slot and group[i] == group[slot]]
            longest = sorted(siblings, key=len, reverse=True)[: MAX_SOURCES - 1]
            expected.append(search(own, longest, *sizes))
        assert draft(texts, group, range(SLOTS)) == expected
