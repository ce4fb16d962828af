"""Where a request's optional outputs gather. Memory follows the tokens produced."""

import math

import numpy as np

from jaxmind.sampling.logprobs import Logprobs


def pack_logprobs(logprobs: Logprobs, top: int) -> np.ndarray:
    """For each token its logprob, and then the id and logprob of each of the `top` likeliest, all
    as int32 bits. Whoever wants fewer alternatives takes a shorter slice."""
    chosen, top_tokens, top_values = map(np.asarray, logprobs)
    packed = np.empty((*chosen.shape, 1 + 2 * top), np.int32)
    packed[..., 0] = chosen.view(np.int32)
    packed[..., 1::2], packed[..., 2::2] = (
        top_tokens[..., :top],
        top_values[..., :top].view(np.int32),
    )
    return packed


class LogprobLog:
    """Rows of `pack_logprobs`. They become Python's floats and dicts only when an API asks."""

    def __init__(self, top: int) -> None:
        self.top, self._width, self._packed = top, 1 + 2 * top, bytearray()

    def __len__(self) -> int:
        return len(self._packed) // (4 * self._width)

    def extend(self, packed: np.ndarray) -> None:
        self._packed += packed[:, : self._width].tobytes()

    def packed(self) -> np.ndarray:
        return self._columns(np.int32).copy()

    def chosen(self) -> list[float]:
        return self._columns(np.float32)[:, 0].tolist()

    def alternatives(self, tokens: list[int]) -> list[dict[int, float]]:
        """For each of the log's `tokens`, the likeliest tokens and itself."""
        own = zip(tokens, self.chosen(), strict=True)
        if not self.top:
            return [{token: value} for token, value in own]
        ids, values = self._columns(np.int32)[:, 1::2], self._columns(np.float32)[:, 2::2]
        rows = zip(ids.tolist(), values.tolist(), strict=True)
        tops = [dict(zip(*row, strict=True)) for row in rows]
        # A filter may leave fewer tokens than were asked for.
        for row in np.flatnonzero(~(values > -math.inf).all(axis=1)).tolist():
            tops[row] = {token: value for token, value in tops[row].items() if value > -math.inf}
        for top, (token, value) in zip(tops, own, strict=True):
            top[token] = value
        return tops

    def likeliest(self) -> list[int]:
        """The first alternative at each position."""
        return self._columns(np.int32)[:, 1].tolist()

    def _columns(self, dtype: type) -> np.ndarray:
        return np.frombuffer(self._packed, dtype).reshape(-1, self._width)


class RowLog:
    """An array with a row for each position from `first`. One thread may extend it while others
    read."""

    def __init__(self, empty: np.ndarray, first: int = 0) -> None:
        self.rows = self._storage = empty
        self.first = first

    def extend(self, rows: np.ndarray) -> None:
        start, end = len(self.rows), len(self.rows) + len(rows)
        if end > len(self._storage):
            self._storage = np.empty((max(end, 2 * start), *self.rows.shape[1:]), self.rows.dtype)
            self._storage[:start] = self.rows
        self._storage[start:end] = rows
        self.rows = self._storage[:end]
