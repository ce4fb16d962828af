"""Where a request's optional outputs gather. Memory follows the tokens produced."""

import math

import numpy as np

from jaxmind.sampling.sampler import Logprobs


class LogprobLog:
    """Each token's log-probability, alone and among the `top` likeliest."""

    def __init__(self, top: int) -> None:
        self.top = top
        self.chosen: list[float] = []
        self.alternatives: list[dict[int, float]] = []

    def extend(self, tokens: list[int], logprobs: Logprobs, first: int = 0) -> None:
        rows = slice(first, first + len(tokens))
        chosen = logprobs.chosen[rows].tolist()
        ids, values = (x[rows, : self.top].tolist() for x in logprobs[1:])
        self.chosen += chosen
        for i, token in enumerate(tokens):
            possible = {t: v for t, v in zip(ids[i], values[i], strict=True) if v > -math.inf}
            self.alternatives.append(possible | {token: chosen[i]})


class RowLog:
    """An array that grows by rows. One thread may extend it while others read."""

    def __init__(self, empty: np.ndarray) -> None:
        self.rows = self._storage = empty

    def extend(self, rows: np.ndarray) -> None:
        start, end = len(self.rows), len(self.rows) + len(rows)
        if end > len(self._storage):
            self._storage = np.empty((max(end, 2 * start), *self.rows.shape[1:]), self.rows.dtype)
            self._storage[:start] = self.rows
        self._storage[start:end] = rows
        self.rows = self._storage[:end]
