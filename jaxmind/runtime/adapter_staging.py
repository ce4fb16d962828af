"""Makes the engine's own copy of an adapter, arranged so that it can take a place at any time.

One from files stays on the host. One from device arrays stays on the devices, and only its
checksums and a flag that says whether it is finite are read.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmind.checkpoint.adapter_factors import Factors, highest_rank
from jaxmind.checkpoint.adapter_layout import linear_groups
from jaxmind.layers.sharding import automatic_mesh, check_reachable, put, replicated
from jaxmind.models.decoder import Decoder
from jaxmind.request import Adapter
from jaxmind.runtime.adapter_store import AdapterRoom
from jaxmind.runtime.devices import own_jax_settings
from jaxmind.runtime.weights_digest import checksum
from jaxmind.validation import some


class AdapterStager:
    def __init__(self, model: Decoder, room: AdapterRoom) -> None:
        """The model may be abstract. Other replicas copy from its devices."""
        groups = self._groups = linear_groups(model)
        self._placement, self._room = model.placement, room
        self.staged: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()  # By key.

        def fuse(pairs: dict[str, Any], named_scales: tuple[tuple[str, float], ...]) -> Any:
            scales = dict(named_scales)
            factors = {name: Factors(a, b, scales[name]) for name, (a, b) in pairs.items()}
            fused = tuple(group.fuse(factors, jnp).widened(room.rank) for group in groups)
            arrays = jax.tree.leaves(fused)
            is_finite = jnp.stack([jnp.isfinite(x).all() for x in arrays]).all()
            return fused, (jnp.stack([checksum(x) for x in arrays]), is_finite)

        self._fuse = jax.jit(fuse, static_argnums=1, out_shardings=PartitionSpec())

    def stage(self, factors: Mapping[str, Factors]) -> Adapter:
        """Afterwards nothing refers to the caller's arrays."""
        if (rank := highest_rank(factors)) > self._room.max_rank:
            raise ValueError(
                f"its rank is {rank}, and max_lora_rank={self._room.max_rank}: raise that"
            )
        arrays = [x for name in sorted(factors) for x in factors[name][:2]]
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            raise ValueError("its factors have no values yet: pass real arrays, outside jax.jit")
        for array in arrays:
            check_reachable("a factor", array)
        if first := next((x.sharding for x in arrays if isinstance(x, jax.Array)), None):
            adapter, is_finite = self._on_devices(factors, automatic_mesh(first))
        else:
            adapter, is_finite = self._on_host(factors)
        if not is_finite:  # Every token meets every adapter's B, and 0 x NaN would spoil them all.
            raise self._not_finite(factors)
        return self.staged.setdefault(adapter.key, adapter)

    def _on_host(self, factors: Mapping[str, Factors]) -> tuple[Adapter, bool]:
        with np.errstate(over="ignore", invalid="ignore"):
            fused = [group.fuse(factors, np) for group in self._groups]
        key, arrays = xxhash.xxh3_128(), jax.tree.leaves(fused)
        for array in arrays:
            key.update(repr(array.shape).encode())
            key.update(array.tobytes())
        return Adapter(key.digest(), tuple(fused)), all(np.isfinite(x).all() for x in arrays)

    def _on_devices(self, factors: Mapping[str, Factors], mesh: Mesh) -> tuple[Adapter, bool]:
        """The factors are fused where they are, so that few arrays travel. They are replicated
        first, since from any other sharding `device_put` may copy through the host."""
        scales = tuple(sorted((name, each.scale) for name, each in factors.items()))
        with own_jax_settings(replace(self._placement, mesh=mesh)):
            pairs = {name: [_on_mesh(x, mesh) for x in factors[name][:2]] for name, _ in scales}
            fused, checks = self._fuse(pairs, scales)
            sums, is_finite = jax.device_get(checks)
        with own_jax_settings(self._placement):
            landed = jax.tree.map(lambda x: put(x, self._placement.sharding()), fused)
        key = xxhash.xxh3_128_digest(sums.tobytes())
        return Adapter(key, jax.block_until_ready(landed)), bool(is_finite)

    def _not_finite(self, factors: Mapping[str, Factors]) -> ValueError:
        dtype = self._placement.dtype

        def fits(array: Any, scale: float) -> bool:
            whole = np.asarray(replicated(array, self._placement.mesh), np.float32)
            return bool(np.isfinite((whole * scale).astype(dtype)).all())

        with own_jax_settings(self._placement), np.errstate(over="ignore", invalid="ignore"):
            wrong = [
                name for name, (a, b, x) in sorted(factors.items()) if not fits(a, 1) & fits(b, x)
            ]
        return ValueError(f"the factors of {some(wrong)} are not finite in {dtype}")


def _on_mesh(array: Any, mesh: Mesh) -> Any:
    """Most arrays are there already, or need only a new label."""
    if not isinstance(array, jax.Array):
        return array
    if isinstance(sharding := array.sharding, NamedSharding):
        if sharding.mesh == mesh:
            return array
        if automatic_mesh(sharding) == mesh:
            return put(array, NamedSharding(mesh, sharding.spec))
    elif mesh.size == 1 and sharding.device_set == {mesh.devices.item()}:
        return array
    return replicated(array, mesh)
