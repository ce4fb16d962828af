"""Plans shared-prefix attention: which of a step's rows read which keys together.

Common prefixes form a tree, as with groups of samples under one instruction. Each node that is
worth it becomes a *segment*: a range of keys, and the rows that see it. Its tokens are dealt into
tiles. Rows with many tokens take no part, since they fill tiles by themselves.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxmind.scheduling.limits import Limits, Sharing
from jaxmind.scheduling.prefix_order import PrefixOrder
from jaxmind.scheduling.step import SharingPlan


class _Segment(NamedTuple):
    members: slice  # Of the candidates.
    first_page: int
    end_page: int
    tile_starts: list[int]  # The first member of each tile, and then the end of the last.


class SharingPlanner:
    def __init__(self, limits: Limits, sharing: Sharing, order: PrefixOrder) -> None:
        self._page_size, self._sharing, self._order = limits.page_size, sharing, order
        self._min_pages = limits.pages_for(sharing.min_keys)
        self._inputs: object = None
        self._plan: SharingPlan | None = None

    def plan(
        self, slots: np.ndarray, starts: np.ndarray, num_tokens: np.ndarray
    ) -> SharingPlan | None:
        """None if sharing would not pay. While the rows stay, the result is the same object."""
        has_prefix = starts >= self._order.num_pages[slots] * self._page_size
        is_candidate = has_prefix & (2 * num_tokens <= self._sharing.tile_tokens)
        inputs = self._order.version, slots.tobytes(), num_tokens.tobytes(), is_candidate.tobytes()
        if inputs != self._inputs:
            self._inputs, self._plan = inputs, self._plan_anew(slots, num_tokens, is_candidate)
        return self._plan

    def _plan_anew(
        self, slots: np.ndarray, num_tokens: np.ndarray, is_candidate: np.ndarray
    ) -> SharingPlan | None:
        order, sharing = self._order, self._sharing
        if sum(order.common_pages) * self._page_size < sharing.min_saving:
            return None
        row_of_slot = np.full(len(order.num_pages), -1)
        row_of_slot[slots[is_candidate]] = np.flatnonzero(is_candidate)
        rows = row_of_slot[order.slots]
        if len(kept := np.flatnonzero(rows >= 0)) < sharing.min_rows:
            return None
        rows = rows[kept]
        common_pages = np.minimum.reduceat(order.common_pages[: kept[-1] + 1], kept[:-1] + 1)

        max_tiles = sharing.max_tiles(len(slots))
        segments = self._choose(common_pages.tolist(), num_tokens[rows], max_tiles)
        saving = sum(
            (each.end_page - each.first_page) * (_num_members(each) - _num_tiles(each))
            for each in segments
        )
        if saving * self._page_size < sharing.min_saving:
            return None
        return self._deal(self._split(segments, len(rows), max_tiles), rows, num_tokens)

    def _choose(self, common_pages: list[int], sizes: np.ndarray, max_tiles: int) -> list[_Segment]:
        """Parents come before their children, which also cover the keys of a parent left out."""
        sharing, segments = self._sharing, []
        covered, num_parts = np.zeros((2, len(sizes)), np.int64)
        for members, end_page in reversed(list(_nodes(common_pages))):
            first_page = int(covered[members.start])
            if (
                members.stop - members.start < sharing.min_rows
                or end_page - first_page < self._min_pages
                or num_parts[members.start] == sharing.max_parts
            ):
                continue
            tile_starts = _pack(sizes[members].tolist(), members.start, sharing.tile_tokens)
            segment = _Segment(members, first_page, end_page, tile_starts)
            if _num_tiles(segment) <= max_tiles:
                segments.append(segment)
                max_tiles -= _num_tiles(segment)
                covered[members] = end_page
                num_parts[members] += 1
        return segments

    def _split(self, segments: list[_Segment], num_members: int, max_tiles: int) -> list[_Segment]:
        """Cut long ranges of keys, so that there are enough tiles to fill the device."""
        sharing, pieces = self._sharing, []
        work = sum(_num_tiles(each) * (each.end_page - each.first_page) for each in segments)
        share = max(work / sharing.parallel_tiles, 2 * self._min_pages)
        spare_tiles = max_tiles - sum(map(_num_tiles, segments))
        spare_parts = np.full(num_members, sharing.max_parts)
        for each in segments:
            spare_parts[each.members] -= 1
        for each in segments:
            pages = each.end_page - each.first_page
            cuts = round(pages / share) - 1
            if cuts > 0:
                cuts = min(cuts, spare_tiles // _num_tiles(each), spare_parts[each.members].min())
                spare_tiles -= cuts * _num_tiles(each)
                spare_parts[each.members] -= cuts
            count = max(cuts, 0) + 1
            bounds = pairwise(each.first_page + pages * i // count for i in range(count + 1))
            pieces += [each._replace(first_page=first, end_page=end) for first, end in bounds]
        return pieces

    def _deal(
        self, segments: list[_Segment], rows: np.ndarray, num_tokens: np.ndarray
    ) -> SharingPlan:
        size, sizes = self._sharing.tile_tokens, num_tokens[rows]
        # The candidates' tokens, one member's after another's.
        bounds = np.concatenate([[0], np.cumsum(sizes)])
        offsets = (np.cumsum(num_tokens) - num_tokens)[rows]
        tokens = np.arange(bounds[-1]) + np.repeat(offsets - bounds[:-1], sizes)

        shared_len, num_parts = np.zeros((2, len(num_tokens)), np.int32)
        places = np.full((len(num_tokens), self._sharing.max_parts), -1, np.int32)
        tiles: list[tuple[int, int, int, int]] = []
        # The longest first, since one that started last would run on alone.
        for segment in sorted(segments, key=lambda each: each.first_page - each.end_page):
            keys = segment.first_page * self._page_size, segment.end_page * self._page_size
            for first, end in pairwise(segment.tile_starts):
                own = rows[first:end]
                places[own, num_parts[own]] = len(tiles) * size + bounds[first:end] - bounds[first]
                tiles.append((bounds[first], bounds[end], *keys))
            own = rows[segment.members]
            num_parts[own] += 1
            shared_len[own] += keys[1] - keys[0]
        first_token, end_token, first_key, end_key = np.array(tiles).T
        index = np.minimum(first_token[:, None] + np.arange(size), end_token[:, None] - 1)
        return SharingPlan(tokens[index], first_key, end_key, shared_len, places)


def _nodes(common_pages: list[int]) -> Iterator[tuple[slice, int]]:
    """The tree's nodes, children first: which sequences have a prefix in common, and its pages.
    `common_pages` are those of neighbours in sorted order."""
    open_nodes = [(0, 0)]
    for index, pages in enumerate([*common_pages, 0]):
        first = index
        while open_nodes[-1][1] > pages:
            first, depth = open_nodes.pop()
            yield slice(first, index + 1), depth
        if open_nodes[-1][1] < pages:
            open_nodes.append((first, pages))


def _pack(sizes: list[int], first: int, tile_tokens: int) -> list[int]:
    """Each member's tokens stay in one tile."""
    starts, room = [], 0
    for member, size in enumerate(sizes, first):
        if size > room:
            starts.append(member)
            room = tile_tokens
        room -= size
    return [*starts, first + len(sizes)]


def _num_members(segment: _Segment) -> int:
    return segment.members.stop - segment.members.start


def _num_tiles(segment: _Segment) -> int:
    return len(segment.tile_starts) - 1
