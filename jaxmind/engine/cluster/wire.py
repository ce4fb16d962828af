"""Messages as bytes. Only the types that are listed here can arrive, so a message runs no code."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import msgpack
import numpy as np

from jaxmind.request import EmbedSpan
from jaxmind.sampling.constraints import Constraints
from jaxmind.sampling.settings import Settings
from jaxmind.scheduling import step

_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        Constraints,
        EmbedSpan,
        Settings,
        step.AdapterChanges,
        step.Admission,
        step.OutputRange,
        step.PageRun,
        step.SchedulerOutput,
        step.SharingPlan,
        step.StateCopies,
    )
}
_BUILDERS: dict[str, Any] = _RECORDS | {
    "tuple": lambda *items: items,
    "int": int,
    "array": lambda dtype, shape, data: np.frombuffer(data, jnp.dtype(dtype)).reshape(shape),
}
_TEXT = {"unicode_errors": "surrogatepass"}  # Any Python string must come back as it was.


def encode(message: Any) -> bytes:
    return msgpack.packb(message, default=_take_apart, strict_types=True, **_TEXT)


def decode(data: bytes | bytearray) -> Any:
    return msgpack.unpackb(data, ext_hook=_build, strict_map_key=False, **_TEXT)


def _take_apart(value: Any) -> Any:
    """What msgpack has no type for, as the name of a builder and its arguments."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray):
        parts = ["array", value.dtype.name, value.shape, value.tobytes()]
    elif _RECORDS.get(name := type(value).__name__) is type(value):
        parts = [name, *value]
    elif isinstance(value, tuple):
        parts = ["tuple", *value]
    elif isinstance(value, int):  # One of more than 64 bits.
        parts = ["int", str(int(value))]
    else:
        raise ValueError(f"a {name} cannot be sent to another process")
    return msgpack.ExtType(0, encode(parts))


def _build(_code: int, data: bytes) -> Any:
    name, *arguments = decode(data)
    return _BUILDERS[name](*arguments)
