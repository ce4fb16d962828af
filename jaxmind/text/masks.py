"""The tokens that a batch's grammars allow, as a bit for each token in a row for each sequence."""

import time
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from jaxmind.text.guide import BudgetGuide, Guide

if TYPE_CHECKING:
    from llguidance import LLExecutor

# Masks move to a thread pool once they have taken longer than waking it does, beyond what so many
# cheap ones would take.
_WAKING_SECONDS = 1e-3
_CHEAP_MASK_SECONDS = 2e-5


def fill_masks(guides: Mapping[int, Guide | BudgetGuide], masks: np.ndarray) -> None:
    """In each guide's row, set a bit for every token that may come next. Other rows may change."""
    _fill_grammar_masks({row: g for row, g in guides.items() if isinstance(g, Guide)}, masks)
    for row, guide in guides.items():
        if isinstance(guide, BudgetGuide):
            preamble = guide.preamble
            masks.view(np.uint32)[row] = preamble.mask() if preamble.must_close else 0xFFFFFFFF


def _fill_grammar_masks(guides: Mapping[int, Guide], masks: np.ndarray) -> None:
    if not guides:
        return
    preambles = {row: guide.preamble for row, guide in guides.items() if guide.preamble}
    thinking = {row for row, preamble in preambles.items() if preamble.is_thinking}
    if len(thinking) < len(guides):
        _compute_masks({row: guides[row] for row in guides if row not in thinking}, masks)
    bits, first = masks.view(np.uint32), next(iter(guides.values()))
    for row, preamble in preambles.items():
        bits[row] = preamble.mask() if row in thinking else preamble.mask() | bits[row]
    ends = [(token >> 5, np.uint32(1 << (token & 31))) for token in first.eos_ids]
    for word, bit in ends:
        bits[:, word] &= ~bit
    ending = [row for row, guide in guides.items() if guide.may_end(bits[row])]
    for word, bit in ends:
        bits[ending, word] |= bit


def allowed_tokens(guide: Guide | BudgetGuide) -> np.ndarray:
    """One guide's mask, as a bool for each of the model's logits."""
    masks = np.zeros((1, -(-guide.vocab // 32)), np.int32)
    fill_masks({0: guide}, masks)
    return np.unpackbits(masks.view(np.uint8), count=guide.vocab, bitorder="little").astype(bool)


def _compute_masks(guides: Mapping[int, Guide], masks: np.ndarray) -> None:
    """Most masks take less time than waking a pool of threads does."""
    from llguidance.numpy import fill_next_token_bitmask_par

    assert masks.flags.c_contiguous and max(guides) < len(masks)
    address, row_bytes = masks.ctypes.data, masks[0].nbytes
    left, deadline = iter(guides.items()), time.perf_counter() + _WAKING_SECONDS
    for row, guide in left:
        guide.matcher.unsafe_compute_mask_ptr(address + row * row_bytes, row_bytes)
        deadline += _CHEAP_MASK_SECONDS
        if time.perf_counter() > deadline:
            break
    if costly := [(guide.matcher, row) for row, guide in left]:
        fill_next_token_bitmask_par(_threads(), costly, masks)


@cache
def _threads() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()
