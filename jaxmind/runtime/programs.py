"""The compiled programs, each bucketed in one dimension. No other step ever compiles.

Weights are a flat list of arguments; the model is put together again only while tracing.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import product, starmap
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Compiled, Lowered, Wrapped
from tqdm import tqdm

from jaxmind.config import EngineConfig
from jaxmind.models.decoder import Decoder
from jaxmind.runtime import slot_state, steps
from jaxmind.runtime.buckets import REPORT_ROWS, Buckets, Ladder
from jaxmind.runtime.devices import own_jax_settings
from jaxmind.runtime.host import usable_cores
from jaxmind.runtime.lowering_pool import LoweringPool
from jaxmind.runtime.platforms import platform_defaults
from jaxmind.runtime.program_store import ProgramStore
from jaxmind.runtime.reserved import SPARE_ROWS
from jaxmind.runtime.shared_tiles import PackedPrefixes, packed_shapes
from jaxmind.runtime.slot_state import ADMISSION_WIDTH, SlotState
from jaxmind.runtime.speculation.rounds import speculate, verify_size
from jaxmind.runtime.speculation.setup import drafter_for
from jaxmind.sampling.constraints import Constraints
from jaxmind.sampling.processor import trace_once
from jaxmind.sampling.settings import Settings
from jaxmind.scheduling.limits import Limits
from jaxmind.settings import values_where

ORDINARY_TOP = 20  # Alternatives that every warm program can report.
# Up to here XLA's tuned matmuls beat cuBLAS, by 5% on an 8B model. At 128 rows they lose.
_TUNED_ROWS = 8
_PAGE_ENTRIES = 2048  # Written at once.
# Shared-prefix attention costs each layer a launch, even when nothing is shared. Larger programs
# always have it. Up to the last of these sizes, only a twin of each size does.
_SHARING_TWINS = {"decode": (16, 64), "decode_forward": (32,), "forward": (256,)}


class Key(NamedTuple):
    kind: Literal[
        "forward",
        "embedded_forward",
        "decode_forward",
        "sample",
        "decode",
        "speculate",
        "review",
        "score",
        "gather",
        "gather_scored",
        "logits",
        "admit",
        "write_history",
        "write_page_table",
        "install_constraints",
        "copy_page",
        "copy_state",
    ]
    size: int = 0
    top: int = ORDINARY_TOP
    shares: bool = False  # Whether it takes a plan of shared prefixes.
    sharded: bool = False  # Whether it samples without gathering the logits, for plain rows.


class Programs:
    def __init__(self, model: Decoder, config: EngineConfig, limits: Limits, max_len: int) -> None:
        scored = platform_defaults(model.placement.platform).most_scored
        self.buckets = Buckets.covering(config, has_bursts=bool(limits.bursts), most_scored=scored)
        self._ladders = {
            "decode": self.buckets.decode_rows,
            "decode_forward": self.buckets.sample_rows,
            "forward": self.buckets.tokens,
        }
        self.compiled: dict[Key, Compiled] = {}
        self._config, self._limits, self._placement = config, limits, model.placement
        self.hidden, self.mask_words = model.spec.hidden, -(-model.spec.vocab // 32)
        self.max_pages = limits.pages_for(max_len)
        weights, self._structure = jax.tree.flatten(model)
        self._weights = [
            jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding) for w in weights
        ]
        self.caches = model.abstract_caches((limits.pages + 1) * limits.page_size)  # With page 0.
        num_paged = len(self.caches)
        self.caches += model.abstract_states(limits.states + 1)
        self.copied_pools = {"copy_page": slice(num_paged), "copy_state": slice(num_paged, None)}
        self.state = self._abstract_state(max_len, model.spec.vocab)
        self._drafter = drafter = drafter_for(config)
        self._observer = drafter if drafter and drafter.observes else None
        if drafter and limits.speculation:
            self.draft_rows = Ladder.up_to(limits.speculation.max_rows, (1, 4, 8, 16))
            memory = drafter.abstract_memory(model, limits.slots)
            self.state = self.state._replace(draft_memory=memory)
        processor = config.logits_processor
        self._processor = processor and trace_once(processor, model.spec.vocab, max_len)
        # With a processor, no row is plain.
        self.has_sharded_twins = model.placement.tp > 1 and not processor
        layout = [(path, w.shape, w.dtype) for path, w in jax.tree.leaves_with_path(model)]
        settings = list(values_where(config, lambda each: each.shapes_programs).items())
        shapes = limits.pages, limits.page_size, limits.states, limits.sharing, max_len
        self._store = ProgramStore(model.placement, model.spec, layout, settings, shapes)

    def __getitem__(self, key: Key) -> Compiled:
        if key not in self.compiled:
            stored = self._store.load(self._name(key))
            self.compiled[key] = stored or self._compilation(key, self.lower(key))()
        return self.compiled[key]

    def write_key(self, table: str) -> Key:
        """The program that writes entries into this table of the slot state."""
        if table == "history":
            return Key("write_history", self._limits.tokens)
        return Key("write_page_table", _PAGE_ENTRIES)

    def step_key(
        self, kind: Literal["decode", "decode_forward", "forward"], needed: int, *, shares: bool
    ) -> Key:
        """The program for so many rows or tokens."""
        ladder, twins = self._ladders[kind], _SHARING_TWINS[kind]
        size = ladder.fit(needed)
        if size > twins[-1]:
            return Key(kind, size, shares=self._limits.sharing is not None)
        if shares:
            size = ladder.fit(min(Ladder(twins).fit(size), ladder.sizes[-1]))
        return Key(kind, size, shares=shares)

    def ordinary(self) -> list[Key]:
        """All that generation needs, short of embeddings, prompt outputs and many alternatives."""

        def all_of(kind: Any) -> dict[Key, None]:
            sizes = product(self._ladders[kind].sizes, {False, self._limits.sharing is not None})
            return dict.fromkeys(self.step_key(kind, size, shares=shares) for size, shares in sizes)

        drafting = self.draft_rows.sizes if self._drafter else ()
        sampling = [
            *(Key("speculate", size) for size in drafting),
            *(all_of("decode") if self._limits.bursts else ()),
            *(Key("sample", size) for size in self.buckets.sample_rows.sizes),
        ]
        return [  # The slowest to compile go first.
            *sampling,
            *(key._replace(sharded=True) for key in sampling if self.has_sharded_twins),
            *all_of("forward"),
            *all_of("decode_forward"),
            *(Key("review", size) for size in drafting if self._reviews),
            Key("admit"),
            self.write_key("history"),
            self.write_key("page_table"),
            Key("install_constraints"),
            Key("copy_page"),
            *([Key("copy_state")] if self._limits.states else []),
        ]

    @property
    def _reviews(self) -> bool:
        speculation = self._limits.speculation
        return bool(speculation and speculation.adaptive and speculation.has_hindsight)

    def scoring(self, top: int) -> list[Key]:
        """All that prompt logprobs need besides, to report this many alternatives."""
        steps = {*self.buckets.tokens.sizes, *self.buckets.sample_rows.sizes}
        return [
            *(score_key(size, top) for size in self.buckets.score_rows.sizes),
            *(Key("gather_scored", size) for size in sorted(steps)),
        ]

    def compile_all(
        self, keys: list[Key], workers: LoweringPool | None = None, *, quiet: bool = False
    ) -> None:
        if not (keys := [key for key in keys if key not in self.compiled]):
            return
        threads, jobs = ThreadPoolExecutor(usable_cores()), {}
        try:
            stored = zip(keys, threads.map(self._store.load, map(self._name, keys)), strict=True)
            self.compiled.update({key: program for key, program in stored if program})
            if not (missing := [key for key in keys if key not in self.compiled]):
                return
            bar = tqdm(None, "Compiling", len(missing), unit="program", leave=False, disable=quiet)
            with bar:
                # Lowering holds the GIL and compiling does not, so the next lowers meanwhile.
                for key, lowered in self.lower_all(missing, workers or LoweringPool(0)):
                    jobs[key] = threads.submit(self._compilation(key, lowered))
                    jobs[key].add_done_callback(lambda _: bar.update())
                self.compiled.update({key: job.result() for key, job in jobs.items()})
        finally:
            threads.shutdown(cancel_futures=True)

    def lower_all(self, keys: list[Key], workers: LoweringPool) -> Iterator[tuple[Key, Lowered]]:
        """In the order in which they are ready."""
        here = [key for key in keys if self._runs_processor(key)]
        anywhere = [key for key in keys if key not in here]
        lower = self._for_workers().lower
        for key, program in workers.lower(lower, anywhere, self._placement, only_here=here):
            lowered = None
            if program:
                try:
                    with own_jax_settings(self._placement):
                        lowered = program.adopt(self._signature(key)[1])
                except Exception as error:  # Whatever is wrong with it, lowering is the remedy.
                    workers.warn(error)
            yield key, lowered or self.lower(key)

    def _for_workers(self) -> "Programs":
        """A copy that only lowers, without what is tied to this process."""
        bare = copy(self)
        del bare.compiled, bare._store
        bare._config, bare._processor = replace(self._config, logits_processor=None), None
        return bare

    def _name(self, key: Key) -> str:
        drafter = self._drafter if key.kind in ("speculate", "review") else self._observer
        with own_jax_settings(self._placement):
            options = self._options(key)
            return self._store.name(
                key, self._passes(key), drafter, options, self._runs_processor(key)
            )

    def _passes(self, key: Key) -> int:
        """The length of the program's loop."""
        if key.kind == "speculate" and (speculation := self._limits.speculation):
            return speculation.rounds
        return self._limits.burst(key.size) if key.kind == "decode" else 1

    def _runs_processor(self, key: Key) -> bool:
        return self._processor is not None and key.kind in ("sample", "decode", "speculate")

    def _compilation(self, key: Key, lowered: Lowered) -> Callable[[], Compiled]:
        """Reads this thread's settings at once. Any thread may do the rest."""
        # Only tracing tells what a user's function does, so `load` cannot have found it by name.
        finish = self._store.load_or_compile if self._runs_processor(key) else self._store.compile
        return partial(finish, self._name(key), lowered, self._options(key))

    def lower(self, key: Key, platform: str | None = None) -> Lowered:
        with own_jax_settings(self._placement):
            step, arguments = self._signature(key)
            return step.trace(*arguments).lower(
                lowering_platforms=(platform,) if platform else None
            )

    def _signature(self, key: Key) -> tuple[Wrapped, tuple[Any, ...]]:
        kind, size, top, shares, sharded = key
        weights, caches, state, array = self._weights, self.caches, self.state, self._array
        num_slots, layers = self._limits.slots, self._config.hidden_layers
        rows, chunk = array(min(size, num_slots), 3), REPORT_ROWS.sizes[-1]
        scored = self.buckets.score_rows.sizes[-1]
        whole, pool = self._placement.sharding(), jax.tree.map(lambda x: x.sharding, caches)
        paged: dict[str, Any] = {"page_size": self._limits.page_size}
        running = {"reports_experts": self._config.enable_return_routed_experts, **paged}
        plain: dict[str, Any] = running | {"observer": self._observer}
        speculative: dict[str, Any] = running | {"drafter": self._drafter}
        drawing: dict[str, Any] = {"top": top, "processor": self._processor, "sharded": sharded}
        states = partial(self._hidden, layers=1 + len(layers))
        in_place = partial(jax.jit, donate_argnums=0, out_shardings=whole)
        shared = None
        if shares and (sharing := self._limits.sharing):
            shared = PackedPrefixes(*starmap(array, packed_shapes(sharing, rows.shape[0])))
        match kind:
            case "forward" | "embedded_forward" | "decode_forward":
                static = {"size": None if kind == "decode_forward" else size, "layers": layers}
                outputs = pool, whole, whole, whole, whole
                step = self._jit(steps.forward, [1, 2], outputs, **static, **plain)
                embeds = None
                if kind == "embedded_forward":
                    embeds = steps.InputEmbeds(array(size, dtype=bool), self._hidden(size))
                return step, (weights, caches, state, rows, embeds, shared)
            case "sample":
                step = self._jit(steps.sample, [1], whole, **drawing)
                hidden, masks = self._hidden(num_slots + SPARE_ROWS), array(size, self.mask_words)
                return step, (weights, state, rows, hidden, masks)
            case "decode":
                static = {"burst": self._passes(key), **drawing, **plain}
                step = self._jit(steps.decode, [1, 2], (pool, whole, whole), **static)
                return step, (weights, caches, state, rows, shared)
            case "speculate":
                static = {"rounds": self._passes(key), **drawing, **speculative}
                step = self._jit(speculate, [1, 2], (pool, whole, whole, whole), **static)
                return step, (weights, caches, state, rows, array(num_slots))
            case "review":
                assert self._drafter
                step = jax.jit(self._drafter.review, out_shardings=whole)
                return step, (state, rows, array(num_slots))
            case "score":
                step = self._jit(steps.score, [], whole, top=top)
                return step, (weights, states(scored), array(size))
            case "gather" | "gather_scored":
                step = jax.jit(steps.gather, out_shardings=whole)
                places = array(chunk if kind == "gather" else scored)
                return step, (states(size + SPARE_ROWS), places)
            case "logits":
                step = self._jit(steps.logits, [], whole, rows=size)
                return step, (weights, states(chunk))
            case "admit":
                return in_place(slot_state.admit), (state, array(num_slots, ADMISSION_WIDTH))
            case "write_history":
                return in_place(slot_state.write_entries), (state.history, array(size, 3))
            case "write_page_table":
                return in_place(slot_state.write_entries), (state.page_table, array(size, 3))
            case "install_constraints":
                arguments = state, array(3), self._abstract_constraints(state.token_counts.shape[1])
                return in_place(slot_state.install_constraints), arguments
            case "copy_page" | "copy_state":  # An entry of state is a page of one cell.
                pools, cells = self.copied_pools[kind], self._limits.page_size
                copy_one = partial(steps.copy_page, page_size=cells if kind == "copy_page" else 1)
                step = jax.jit(copy_one, donate_argnums=0, out_shardings=pool[pools])
                return step, (caches[pools], array(2))

    def _jit(
        self, step: Callable[..., Any], donated: list[int], outputs: Any, **static: Any
    ) -> Wrapped:
        """`step`, taking the flat weights in place of its model."""
        structure = self._structure

        def with_weights(weights: list[jax.Array], *arguments: Any) -> Any:
            return step(jax.tree.unflatten(structure, weights), *arguments, **static)

        with_weights.__name__ = step.__name__  # Names the program in profiles and the cache.
        return jax.jit(with_weights, donate_argnums=donated, out_shardings=outputs)

    def _options(self, key: Key) -> dict[str, Any]:
        if self._placement.platform == "cpu":
            return {}
        options: dict[str, Any] = {
            # Our sorts are small, and XLA's own sort kernel is sure to fit in a CUDA graph.
            "xla_gpu_enable_cub_radix_sort": False,
            # The pool leaves room for all temporaries. This pass counts a loop's weights twice,
            # so on a large model it would recompute values and print warnings.
            "xla_disable_hlo_passes": "rematerialization",
        }
        # Processes that each tuned for themselves could round, and so choose experts, differently.
        if not self._multiplies_few_rows(key) or len(self._placement.processes) > 1:
            options |= {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
        if jax.process_count() > 1:  # Or XLA waits for all processes to compile the same program.
            options["xla_gpu_shard_autotuning"] = False
        if self._config.enforce_eager:
            options["xla_gpu_enable_command_buffer"] = ""
        return options

    def _multiplies_few_rows(self, key: Key) -> bool:
        if key.kind == "speculate" and self._drafter:
            return verify_size(key.size, self._drafter.num_drafts + 1) <= _TUNED_ROWS
        return key.kind == "decode" and key.size <= _TUNED_ROWS

    def _array(self, *shape: int, dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._placement.sharding())

    def _hidden(self, rows: int, layers: int = 1) -> Any:
        return self._array(rows, layers * self.hidden, dtype=self._placement.dtype)

    def _abstract_state(self, max_len: int, vocab: int) -> SlotState:
        limits, column = self._limits, partial(self._array, self._limits.slots)
        return SlotState(
            num_computed=column(),
            rope_scale=column(dtype=jnp.float32),
            settings=column(len(Settings._fields)),
            page_table=column(len(limits.windows) * self.max_pages + bool(limits.states)),
            history=column(max_len),
            token_counts=column(vocab),
            constraints=self._abstract_constraints(vocab, self._limits.slots),
        )

    def _abstract_constraints(self, vocab: int, *leading: int) -> Constraints:
        empty = Constraints.build(vocab)
        return jax.tree.map(lambda x: self._array(*leading, *x.shape, dtype=x.dtype), empty)


def score_key(rows: int, top: int) -> Key:
    """The likeliest token comes with the softmax. Any further one costs a pass over the logits."""
    return Key("score", rows, 1 if top <= 1 else top_width(top))


def top_width(top: int | None) -> int:
    """The alternatives to compute in order to report `top`."""
    return ORDINARY_TOP if top is None or top <= ORDINARY_TOP else 1 << (top - 1).bit_length()
