"""Every private part of JAX that this package uses. None has a public equivalent."""

from typing import Any

import jax
from jax.stages import Lowered

try:
    from jax._src import distributed, xla_bridge
    from jax._src.clusters import SlurmCluster
    from jax._src.config import persistent_cache_min_compile_time_secs
    from jax._src.interpreters import mlir
    from jax._src.xla_bridge import backends_are_initialized
    from jaxlib.mlir import ir
except ImportError as error:
    raise ImportError(
        f"jaxmind needs a private function that JAX {jax.__version__} lacks: "
        "install a JAX from 0.10 to 0.12, or upgrade jaxmind"
    ) from error

__all__ = [
    "SlurmCluster",
    "backends_are_initialized",
    "backends_have_begun_to_start",
    "coordination_client",
    "detach_module",
    "lowering_platform",
    "persistent_cache_min_compile_time_secs",
    "replace_module",
]

# What a lowered program may hold besides its module and signature.
_ATTACHMENTS = "ordered_effects", "unordered_effects", "host_callbacks", "keepalive", "mut"


def backends_have_begun_to_start() -> bool:
    """Takes no lock, since in a forked child the thread that holds it may be gone."""
    return bool(xla_bridge._backends) or xla_bridge._backend_lock.locked()


def coordination_client() -> Any:
    """The key-value store that `jax.distributed.initialize` has connected this process to."""
    return distributed.global_state.client


def lowering_platform(device: jax.Device) -> str:
    """Such as "cuda", where the device itself only says "gpu"."""
    return getattr(device.client, "_raw_platform", device.client.platform)


def detach_module(lowered: Lowered) -> tuple[bytes, list[int]]:
    """The StableHLO, and the leaves of the arguments that it takes."""
    lowering: Any = lowered._lowering
    details = lowering.compile_args
    attached = {name: details[name] for name in _ATTACHMENTS}
    attached["constants"] = lowering.const_args
    attached["layouts"] = any((*details["in_layouts"], *details["out_layouts"]))
    if names := [name for name, value in attached.items() if value]:
        raise ValueError(f"the program cannot leave its process, since it has {', '.join(names)}")
    return mlir.module_to_bytecode(lowering.stablehlo()), sorted(details["kept_var_idx"])


def replace_module(lowered: Lowered, module: bytes, used: list[int]) -> Lowered:
    """Makes `lowered` compile a module that `detach_module` gave, of the same signature."""
    lowering: Any = lowered._lowering
    with mlir.make_ir_context():
        parsed: Any = ir.Module.parse(module)
    own, other = (ir.SymbolTable(x.operation)["main"].type for x in (lowering._hlo, parsed))
    if str(own) != str(other) or sorted(lowering.compile_args["kept_var_idx"]) != used:
        raise ValueError("its program has another signature than the engine's")
    lowering._hlo = parsed
    lowering._name = ir.StringAttr(parsed.operation.attributes["sym_name"]).value
    return lowered
