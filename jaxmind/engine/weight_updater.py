"""Changes the weights of a running engine. All replicas change together, between two steps."""

import threading
from functools import partial
from typing import Literal, get_args

from jaxmind.checkpoint.params import CallerTensors, Params, TensorIndex
from jaxmind.config import EngineConfig
from jaxmind.engine.client import EngineClient
from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.engine.cluster.tensors import agreeing, open_tensors
from jaxmind.engine.engine_thread import PauseWhen
from jaxmind.interrupts import uninterrupted
from jaxmind.runtime.live_weights import WeightWriter
from jaxmind.validation import check_choice, check_int

KVChoice = Literal["recompute", "keep"]  # What becomes of the open requests' KV.
_CALL = "update_weights()"


class WeightUpdater:
    def __init__(
        self, client: EngineClient, config: EngineConfig, group: ProcessGroup | None = None
    ) -> None:
        self._client, self._config, self._group = client, config, group
        self.num_updates = 0
        self._writer: WeightWriter | None = None
        self._making_writer = threading.Lock()

    @property
    def version(self) -> int:
        return self._client.cores[0].runner.weight_version

    def update(self, params: Params, kv: KVChoice, version: int | None) -> int:
        """Returns the new version. An update that fails half-way gets one too."""
        check_choice("kv", kv, get_args(KVChoice))
        version = None if version is None else check_int("version", version, 0)
        writer, keeps_kv = self.writer, kv == "keep"
        tensors = None if self._group else self._checked(params)  # While the engine still runs.
        with self._client.paused(PauseWhen.SETTLED if keeps_kv else PauseWhen.CAUGHT_UP):
            # The checks of global arrays are collectives, which must not fall between steps.
            tensors = tensors or self._checked(params)
            before = writer.writes
            try:
                if not writer.write(tensors, is_checked=tensors.headers is not None):
                    raise ValueError("params is empty: give at least one tensor")
            except BaseException as error:
                if writer.writes > before:
                    error.add_note("Some tensors have been written: send them all again.")
                raise
            finally:
                if writer.writes > before:
                    self._take_weights(self.version + 1 if version is None else version, keeps_kv)
            return self.version

    def check_complete(self) -> None:
        """Raise if weights that sleep has freed are still missing."""
        if self._writer:
            self._writer.check_complete()

    def set_version(self, version: int) -> None:
        version = check_int("weight_version", version, 0)
        with self._client.paused(PauseWhen.SETTLED), uninterrupted():
            for core in self._client.cores:
                core.set_version(version)

    @property
    def writer(self) -> WeightWriter:
        """Made when first needed, and only once, since it knows which weights are missing."""
        with self._making_writer:
            if self._writer is None:
                models = [core.runner.model for core in self._client.cores]
                together = partial(agreeing, self._group, _CALL)
                self._writer = WeightWriter(models, TensorIndex(models[0].spec), together)
        return self._writer

    def _checked(self, params: Params) -> CallerTensors:
        """All are checked before any is written, unless they come from an iterator."""
        tensors = open_tensors(self._group, _CALL, params, self.writer.index, self._config)
        if tensors.headers is not None:
            self.writer.check(tensors)
        return tensors

    def _take_weights(self, version: int, keeps_kv: bool) -> None:
        with uninterrupted():
            self.num_updates += 1
            for core in self._client.cores:
                core.take_weights(version, keeps_kv=keeps_kv)
