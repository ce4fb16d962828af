"""Drafts without weights: what followed when the sequence's last tokens occurred before.

A row searches its own history and its siblings', the other samples of its prompt. The search is
one pass of fixed size over those histories, so it needs no index and stays inside a burst.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

MAX_SOURCES = 8  # The histories that a row searches: its own, and its longest siblings'.


def propose(
    history: Int32[Array, "slots max_len"],
    lengths: Int32[Array, " slots"],
    group: Int32[Array, " slots"] | None,
    slot: Int32[Array, " rows"],
    *,
    num_drafts: int,
    min_match: int,
    max_match: int,
) -> tuple[Int32[Array, "rows drafts"], Int32[Array, " rows"]]:
    """Each row's drafts, and how many of them count. The rest are zeros.

    Slots of one `group` are siblings, unless it is negative. The longest match wins, then the one
    that yields more drafts, then the row's own, and then the latest.
    """
    length = lengths.at[slot].get(mode="fill", fill_value=0)
    sources, source_lens = _sources(lengths, group, slot, length)
    back = length[:, None] - 1 - jnp.arange(max_match)
    suffix = jnp.where(back >= 0, history[sources[:, :1], jnp.maximum(back, 0)], -1)
    matched = _match_lengths(history[sources], suffix)

    # A row's own history never runs out: a match near its end is a cycle, and the drafts go round.
    remaining = source_lens[..., None] - jnp.arange(history.shape[1])
    is_own = (jnp.arange(sources.shape[1]) == 0)[:, None]
    available = jnp.where(is_own, num_drafts, jnp.minimum(remaining, num_drafts))
    is_match = (matched >= min_match) & (remaining > 0)
    score = jnp.where(is_match, matched * (num_drafts + 1) + available, 0)

    row, best_score = jnp.arange(len(slot)), score.max(axis=2)
    best = best_score.argmax(axis=1)
    start = (history.shape[1] - 1 - score[..., ::-1].argmax(axis=2))[row, best]
    counts = best_score[row, best] % (num_drafts + 1)
    period = jnp.maximum(source_lens[row, best] - start, 1)
    index = jnp.arange(num_drafts)
    drafts = history[sources[row, best][:, None], start[:, None] + index % period[:, None]]
    return jnp.where(index < counts[:, None], drafts, 0), counts


def _sources(
    lengths: Array, group: Array | None, slot: Array, length: Array
) -> tuple[Int32[Array, "rows sources"], Int32[Array, "rows sources"]]:
    """The slots that each row searches, its own first, and their lengths."""
    if group is None or len(lengths) == 1:
        return slot[:, None], length[:, None]
    own_group = group.at[slot].get(mode="fill", fill_value=-1)[:, None]
    is_sibling = (group == own_group) & (own_group >= 0) & (jnp.arange(len(group)) != slot[:, None])
    count = min(MAX_SOURCES, len(lengths)) - 1
    sibling_lens, siblings = lax.top_k(jnp.where(is_sibling, lengths, 0), count)
    return jnp.column_stack([slot, siblings]), jnp.column_stack([length, sibling_lens])


def _match_lengths(
    tokens: Int32[Array, "rows sources max_len"], suffix: Int32[Array, "rows max_match"]
) -> Int32[Array, "rows sources max_len"]:
    """For each position, how many of the tokens just before it equal `suffix`, which runs
    backwards."""
    max_len, max_match = tokens.shape[2], suffix.shape[1]
    padded = jnp.pad(tokens, ((0, 0), (0, 0), (max_match, 0)), constant_values=-2)
    matched = jnp.zeros_like(tokens)
    for offset in range(max_match):  # From the farthest token, so that a mismatch starts anew.
        wanted = suffix[:, max_match - 1 - offset, None, None]
        matched = jnp.where(padded[..., offset : offset + max_len] == wanted, matched + 1, 0)
    return matched
