"""What the engine and its lowering workers send each other.

A worker has CPU devices in place of the engine's. So each side reads its own mesh and placement
wherever the other wrote one.
"""

import io
import pickle
import sys
from types import FunctionType
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh
from jax.stages import Lowered

from jaxmind.layers.sharding import Placement
from jaxmind.runtime.jax_internals import detach_module, replace_module
from pallas_kernels.backends import Backend
from pallas_kernels.target import Target

_LIBRARIES = {"jaxmind", "pallas_kernels", "jax", "jaxlib", "flax", "numpy", "ml_dtypes"}


class Setup(NamedTuple):
    """The engine's first message."""

    software: str
    target: Target
    lowering_platform: str
    tp: int
    dtype: Any
    backend: Backend
    kv_bits: int
    expert_parallel: bool


class LoweredProgram(NamedTuple):
    """A `Lowered` that belongs to no process."""

    module: bytes
    used: list[int]  # The leaves of the arguments that the module takes.
    donated: list[int]
    outputs: Any

    @classmethod
    def of(cls, lowered: Lowered) -> "LoweredProgram":
        arguments = map(jax.tree.leaves, lowered.args_info[0])
        donated = [i for i, leaves in enumerate(arguments) if any(x.donated for x in leaves)]
        return cls(*detach_module(lowered), donated, lowered.out_info)

    def adopt(self, arguments: tuple[Any, ...]) -> Lowered:
        """Lowers an empty program with the same signature, and puts the module into it.

        `jax.export` would wrap the module in another, and write kernels in an older format.
        """
        outputs, structure = jax.tree.flatten(self.outputs)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs]

        def program(*arguments: Any) -> Any:
            leaves = jax.tree.leaves(arguments)
            results = jax.ffi.ffi_call("replaced", shapes)(*(leaves[i] for i in self.used))
            return jax.tree.unflatten(structure, results)

        shardings = jax.tree.map(lambda x: x.sharding, self.outputs)
        empty = jax.jit(program, donate_argnums=self.donated, out_shardings=shardings)
        return replace_module(empty.lower(*arguments), self.module, self.used)


def pack(message: object) -> bytes:
    """Refuses a user's classes and functions, since a worker must not import their modules."""
    _Packer(file := io.BytesIO()).dump(message)
    return file.getvalue()


def unpack(packed: bytes, placement: Placement) -> Any:
    return _Unpacker(packed, placement).load()


class _Packer(pickle.Pickler):
    def persistent_id(self, part: Any) -> str | None:
        if isinstance(part, Placement):
            return "placement"
        return "mesh" if isinstance(part, Mesh) else None

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, type | FunctionType):
            package = part.__module__.partition(".")[0]
            if package not in _LIBRARIES and package not in sys.stdlib_module_names:
                raise pickle.PicklingError(f"{part.__module__}.{part.__qualname__} is not built in")
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, placement: Placement) -> None:
        super().__init__(io.BytesIO(packed))
        self._own = {"placement": placement, "mesh": placement.mesh}

    def persistent_load(self, name: str) -> Any:
        return self._own[name]
