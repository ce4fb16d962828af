"""A caller's tensors, in an engine that spans processes.

A program on global arrays waits for all processes. So before any is launched, they compare what
they have been given, and one that has an error tells the others.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
import xxhash
from jax.sharding import Mesh

from jaxmind.checkpoint.params import CallerTensors, Params, TensorIndex
from jaxmind.checkpoint.tunix_state import Deferred
from jaxmind.config import EngineConfig
from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.layers.sharding import automatic, automatic_mesh

Pairs = Iterable[tuple[str, Any]]

_PATIENCE = 120  # Seconds. After an error here, the others may be in a collective that never ends.


@contextmanager
def agreeing(group: ProcessGroup | None, call: str) -> Iterator[dict[str, Any]]:
    """Raise in all processes if the block raises in one, or if they put different facts into the
    dictionary. Within one process, only run the block."""
    facts: dict[str, Any] = {}
    if group is None:
        yield facts
        return
    try:
        yield facts
    except Exception as error:
        with suppress(TimeoutError, RuntimeError, ValueError):
            group.exchange(call, (str(error), {}), _PATIENCE)
        raise
    faults, all_facts = zip(*group.exchange(call, (None, facts)), strict=True)
    for index, fault in enumerate(faults):
        if fault is not None:
            raise ValueError(f"{call} has failed in process {index}: {fault}")
    group.compare(call, all_facts)


def describe(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides which programs are run on these, and in what order."""
    facts: dict[str, Any] = {}
    for name, tensor in tensors.items():
        facts[f"the tensor {name}"] = f"{tensor.dtype}{list(tensor.shape)}"
        arrays = tensor.sources if isinstance(tensor, Deferred) else [tensor]
        facts[f"the sharding of {name}"] = digest([_whereabouts(array) for array in arrays])
    return facts | {
        "the number of tensors": len(tensors),
        "the order of the tensors": digest(list(tensors)),
    }


def digest(value: Any) -> bytes:
    return xxhash.xxh3_128_digest(repr(value).encode())


def open_tensors(
    group: ProcessGroup | None,
    call: str,
    params: Params,
    index: TensorIndex,
    config: EngineConfig | None = None,
) -> CallerTensors:
    if group is None:
        return CallerTensors(params, index, config)
    return _AgreedTensors(group, call, params, index, config)


class _AgreedTensors(CallerTensors):
    """Files are read as global arrays, of which each process reads a share."""

    def __init__(
        self,
        group: ProcessGroup,
        call: str,
        params: Params,
        index: TensorIndex,
        config: EngineConfig | None,
    ) -> None:
        self._group, self._call = group, call
        with agreeing(group, call) as facts:
            super().__init__(params, index, config, Mesh(np.array(jax.devices()), ("all",)))
            facts["giving an iterator"] = self.headers is None
            facts["giving a folder"] = self.is_from_files
            facts |= describe(self.headers or {})
        if self.headers is None or self.is_from_files:
            self._pairs = self._in_step(self._pairs)

    def _in_step(self, pairs: Callable[[], Pairs]) -> Callable[[], Pairs]:
        """For tensors that are made one by one, which may fail at any of them."""

        def each() -> Pairs:
            remaining = iter(pairs())
            while True:
                with agreeing(self._group, self._call) as facts:
                    pair = next(remaining, None)
                    facts |= describe(dict([pair] if pair else []))
                if pair is None:
                    return
                yield pair

        return each


def _whereabouts(array: Any) -> Any:
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return "host"
    if array.is_fully_addressable:
        return "this process's devices"
    mesh = automatic_mesh(array.sharding)
    return mesh.device_ids.tolist(), mesh.axis_names, automatic(array.sharding).spec
