"""Decides where a prompt pauses for a snapshot, since a recurrent state cannot be wound back.

Each pause costs the prompt one more step, so it is made only where another sequence is likely to
start: a duplicate, a prompt with the same opening, or the next turn of a chat.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice

from jaxmind.scheduling.limits import Limits
from jaxmind.scheduling.sequence import Sequence

_NEIGHBOURS = 64  # The waiting sequences that a prompt is compared with.
# A chat's next turn may drop the end of this prompt, such as the tag that opens a thought.
_TEMPLATE_TAIL = 8


def plan_snapshots(
    seq: Sequence, waiting: Iterable[Sequence], limits: Limits, *, start: int, cached: int
) -> dict[int, bool]:
    """Lengths past `start`, each with whether it is awaited, or only likely to be of use.
    KV was found for `cached` tokens, but no state to go with it."""
    size, request = limits.page_size, seq.request
    is_cacheable = limits.prefix_caching and seq.is_shareable
    neighbours = list(islice(waiting, _NEIGHBOURS))
    duplicates = [other for other in neighbours if other.shared_prefix_key == seq.shared_prefix_key]

    awaited, likely = set(), set()
    fork_len = seq.shared_prefix_len - 1
    has_forks = any(other.num_cacheable == fork_len for other in duplicates)
    if has_forks or (is_cacheable and request.context_len):
        awaited.add(fork_len)
    elif (is_cacheable or request.keeps_session_kv) and "logprobs" not in seq.missing_outputs:
        likely.add((fork_len - _TEMPLATE_TAIL) // size * size)
    if is_cacheable:
        likely.add(cached // size * size)  # Two prompts have parted here, and more may.
        others = (other for other in neighbours if other.shared_prefix_key != seq.shared_prefix_key)
        least = start // size + 1
        awaited.update(_common_pages(seq, other, size, least) * size for other in others)
    return {length: length in awaited for length in awaited | likely if length > start}


def _common_pages(seq: Sequence, other: Sequence, page_size: int, least: int) -> int:
    """How many pages `other` could take over from `seq`. Fewer than `least` are of no use."""
    last = slice((least - 1) * page_size, least * page_size)
    if seq.tokens[last] != other.tokens[last] or not other.is_shareable:
        return 0  # Most prompts differ at once, and so need not be hashed yet.
    most = min(len(seq.tokens) - 1, other.num_cacheable) // page_size
    ours, theirs = seq.page_keys(most, page_size), other.page_keys(most, page_size)
    return bisect_left(range(most), True, key=lambda index: ours[index] != theirs[index])
