"""Changes the weights of a running engine. All replicas change together, between two steps."""

from functools import cached_property

from jaxmind.checkpoint.params import CallerTensors, Params, TensorIndex
from jaxmind.config import EngineConfig
from jaxmind.engine.client import EngineClient
from jaxmind.interrupts import uninterrupted
from jaxmind.runtime.live_weights import WeightWriter


class WeightUpdater:
    def __init__(self, client: EngineClient, config: EngineConfig) -> None:
        self._client, self._config = client, config

    def update(self, params: Params) -> int:
        """Returns the new version. An update that fails half-way gets one too."""
        writer, cores = self._writer, self._client.cores
        tensors = CallerTensors(params, writer.index, self._config)
        for name, header in (tensors.headers or {}).items():
            writer.check_writable(name, header)
        with self._client.paused(drops_kv=True):
            before = writer.writes
            try:
                if not writer.write(tensors):
                    raise ValueError("params is empty: give at least one tensor")
            except BaseException as error:
                if writer.writes > before:
                    error.add_note("Some tensors have been written: send them all again.")
                raise
            finally:
                if writer.writes > before:
                    with uninterrupted():
                        for core in cores:
                            core.take_weights()
            return cores[0].runner.weight_version

    @cached_property
    def _writer(self) -> WeightWriter:
        models = [core.runner.model for core in self._client.cores]
        return WeightWriter(models, TensorIndex(models[0].spec))
