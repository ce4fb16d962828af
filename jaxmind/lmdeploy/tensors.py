"""A request's output tensors, kept up with its updates."""

import numpy as np

from jaxmind.engine.logs import RowLog
from jaxmind.engine.request_state import RequestState, RequestUpdate
from jaxmind.sampling_params import MAX_LOGPROBS


class OutputTensors:
    """`output_ids` and `sequence_length` are filled in place. The others hold only valid rows,
    and are replaced in `by_name` as they grow."""

    def __init__(self) -> None:
        self.by_name = {
            "output_ids": np.zeros(0, np.int32),
            "sequence_length": np.zeros(1, np.int32),
        }
        self._logs: dict[str, RowLog] = {}
        self._length = 0

    def begin(self, state: RequestState) -> None:
        self.by_name["output_ids"] = np.zeros(state.seq.max_len, np.int32)
        self._append(state.request.prompt)
        self._logs = {str(kind): log for kind, log in state.row_logs.items()}
        if state.request.params.logprobs is not None:
            self._logs |= {name: RowLog(rows) for name, rows in _logprob_rows([]).items()}
        self._publish()

    def update(self, update: RequestUpdate, seq_len: int) -> None:
        self._append(update.token_ids)
        if update.logprobs:
            tops = update.logprobs.alternatives(update.token_ids)
            for name, rows in _logprob_rows(tops).items():
                self._logs[name].extend(rows)
        self._publish()
        self.by_name["sequence_length"][0] = seq_len

    def _append(self, tokens: list[int]) -> None:
        self.by_name["output_ids"][self._length : self._length + len(tokens)] = tokens
        self._length += len(tokens)

    def _publish(self) -> None:
        self.by_name.update({name: log.rows for name, log in self._logs.items()})


def _logprob_rows(tops: list[dict[int, float]]) -> dict[str, np.ndarray]:
    """Each dict descends, except that a sampled token of lower rank comes last."""
    values = np.full((len(tops), MAX_LOGPROBS), -np.inf, np.float32)
    indexes = np.full((len(tops), MAX_LOGPROBS), -1, np.int32)
    counts = np.zeros(len(tops), np.int32)
    for row, top in enumerate(tops):
        *ranked, last = top.items()
        entries = [*ranked[: MAX_LOGPROBS - 1], last]
        counts[row] = count = len(entries)
        indexes[row, :count], values[row, :count] = zip(*entries, strict=True)
    return {"logprob_vals": values, "logprob_indexes": indexes, "logprob_nums": counts}
