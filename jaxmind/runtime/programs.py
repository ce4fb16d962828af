"""The compiled programs, each bucketed in one dimension. Nothing else ever compiles.

Weights are a flat list of arguments; the model is put together again only while tracing.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Compiled, Traced
from tqdm import tqdm

from jaxmind.config import EngineConfig
from jaxmind.models.decoder import Decoder
from jaxmind.runtime import steps
from jaxmind.runtime.buckets import Buckets
from jaxmind.sampling.constraints import Constraints

ORDINARY_TOP = 20  # Alternatives that every warm program can report.
SCORE_CHUNK = 128
TRITON_ROWS = 1


class Key(NamedTuple):
    kind: Literal["forward", "sample", "decode", "score", "install", "copy_page"]
    size: int = 0
    top: int = ORDINARY_TOP


class Shapes(NamedTuple):
    pages: int  # Page 0 included.
    max_len: int
    row_width: int


class Programs:
    def __init__(self, model: Decoder, config: EngineConfig, shapes: Shapes) -> None:
        self.buckets = Buckets.covering(config)
        self.compiled: dict[Key, Compiled] = {}
        self._config, self._shapes, self._on = config, shapes, model.on
        self._hidden = model.spec.hidden
        weights, self._structure = jax.tree.flatten(model)
        self._weights = [
            jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding) for w in weights
        ]
        self.caches = model.abstract_caches(shapes.pages * config.kvcache_block_size)
        self.slots = self._slots(config.slots)

    def __getitem__(self, key: Key) -> Compiled:
        if key not in self.compiled:
            self.compiled[key] = self.trace(key).lower().compile(self._options(key))
        return self.compiled[key]

    def burst(self, rows: int) -> int:
        """Tokens per decode dispatch: enough to hide the host, few enough to waste little."""
        if self._config.decode_burst:
            return self._config.decode_burst
        return 1 if self._on.platform == "cpu" else 8 if rows <= 16 else 4

    def ordinary(self) -> list[Key]:
        """All that generation needs, short of prompt logprobs and long lists of alternatives."""
        return [
            *(Key("decode", size) for size in self.buckets.decode_rows.sizes),
            *(Key("forward", size) for size in self.buckets.tokens.sizes),
            *(Key("sample", size) for size in self.buckets.sample_rows.sizes),
            Key("install"),
            Key("copy_page"),
        ]

    def compile_all(self, keys: list[Key]) -> None:
        threads, jobs = ThreadPoolExecutor(os.cpu_count()), []
        with tqdm(total=len(keys), desc="Compiling", unit="program", leave=False) as bar:
            try:
                # Lowering holds the GIL and compiling does not, so the next lowers meanwhile.
                for key in keys:
                    jobs.append(threads.submit(self.trace(key).lower().compile, self._options(key)))
                    jobs[-1].add_done_callback(lambda _: bar.update())
                self.compiled.update(zip(keys, [job.result() for job in jobs], strict=True))
            finally:
                threads.shutdown(cancel_futures=True)

    def trace(self, key: Key) -> Traced:
        kind, size, top = key
        caches, slots, array = self.caches, self.slots, self._array
        whole, paged = self._on.sharding(), [cache.sharding for cache in caches]
        rows = array(min(size, self._config.slots), self._shapes.row_width)
        page_size = self._config.kvcache_block_size
        match kind:
            case "forward":
                step = jax.jit(
                    self._bind(steps.forward, page_size=page_size),
                    donate_argnums=1,
                    out_shardings=(paged, whole, whole),
                )
                return step.trace(self._weights, caches, slots, rows, array(size))
            case "sample":
                hidden = array(self._config.slots, self._hidden, dtype=self._on.dtype)
                step = jax.jit(
                    self._bind(steps.sample, top=top), donate_argnums=1, out_shardings=whole
                )
                return step.trace(self._weights, slots, rows, hidden)
            case "decode":
                decode = self._bind(
                    steps.decode, page_size=page_size, burst=self.burst(size), top=top
                )
                step = jax.jit(decode, donate_argnums=(1, 2), out_shardings=(paged, whole, whole))
                return step.trace(self._weights, caches, slots, rows)
            case "score":
                hidden = array(size, self._hidden, dtype=self._on.dtype)
                step = jax.jit(self._bind(steps.score, top=top), out_shardings=whole)
                return step.trace(self._weights, hidden, array(SCORE_CHUNK), array(SCORE_CHUNK))
            case "install":
                step = jax.jit(steps.install, donate_argnums=0, out_shardings=whole)
                return step.trace(slots, array(), tuple(self._slots()))
            case "copy_page":
                copy = partial(steps.copy_page, page_size=page_size)
                return jax.jit(copy, donate_argnums=0, out_shardings=paged).trace(caches, array(2))

    def _bind(self, step: Callable[..., Any], **static: int) -> Callable[..., Any]:
        structure, bound = self._structure, partial(step, **static)

        def with_model(weights: list[jax.Array], *args: Any) -> Any:
            return bound(jax.tree.unflatten(structure, weights), *args)

        with_model.__name__ = step.__name__  # Names the program in profiles and the cache.
        return with_model

    def _options(self, key: Key) -> dict[str, Any]:
        if self._on.platform == "cpu":
            return {}
        # Our sorts are small, and XLA's own sort kernel is sure to fit in a CUDA graph.
        options: dict[str, Any] = {"xla_gpu_enable_cub_radix_sort": False}
        if key.size > TRITON_ROWS:
            # XLA's tuned matmuls pay only on few rows, and tuning is most of a cold start.
            options |= {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
        if self._config.enforce_eager:
            options["xla_gpu_enable_command_buffer"] = ""
        return options

    def _array(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._on.sharding())

    def _slots(self, *leading: int) -> steps.Slots:
        row = Constraints.build()
        tables = jax.tree.map(lambda x: self._array(*leading, *x.shape, dtype=x.dtype), row)
        return steps.Slots(self._array(*leading, self._shapes.max_len), tables)
