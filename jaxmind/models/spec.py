"""Everything that the decoder needs to know about a model, and nothing about its name."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from jaxmind.layers.cache_spec import RecurrentCacheSpec
from jaxmind.layers.decoder_layer import LayerSpec
from jaxmind.layers.experts import ExpertsSpec
from jaxmind.layers.formats.base import WeightFormat
from jaxmind.layers.formats.dense import DENSE
from jaxmind.layers.mtp import MTP
from jaxmind.layers.norm import NormSpec
from jaxmind.layers.per_layer_input import PerLayerEmbeddingsSpec
from jaxmind.layers.rope import Rope
from jaxmind.models.cache_groups import CacheGroups
from jaxmind.models.multimodal import usual_name


@dataclass(frozen=True)
class ModelSpec:
    vocab: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    trained_len: int
    max_len: int  # The context length, after RoPE scaling.
    norm: NormSpec
    tied_head: bool = False
    ties_missing_head: bool = False  # Whether a checkpoint without a head is tied all the same.
    embedding_gain: float = 1.0
    per_layer_embeddings: PerLayerEmbeddingsSpec | None = None
    logit_cap: float | None = None
    logn: bool = False  # Whether queries past `trained_len` are scaled up.
    weight_format: WeightFormat = DENSE
    # Rules use Llama's tensor names. Each pair is a part of such a name, and this model's for it.
    renames: tuple[tuple[str, str], ...] = ()
    draft_layers: int = 0  # Layers for multi-token prediction, which a checkpoint has past ours.
    native_tokenizer: bool = False  # Whether we read tokenizer.model ourselves.
    # Modules that a multimodal checkpoint has beside this model, and that are never loaded.
    towers: tuple[str, ...] = ()
    # Modules of this model that a checkpoint may have, although nothing reads them.
    unused_modules: tuple[str, ...] = ()
    mtp: LayerSpec | None = None  # The layer of the head for multi-token prediction, if it is used.
    # The decoder sets it. Repeated KV heads change the best cache groups, and nothing else here.
    tp: int = field(default=1, compare=False, repr=False)

    def __post_init__(self) -> None:
        # The scheduler knows one window size, and a sequence has one `rope_scale`.
        windows = sorted({layer.cache.window for layer in self.layers if layer.cache.window})
        if len(windows) > 1:
            raise ValueError(f"windows of different sizes {tuple(windows)} are not supported")
        recurrent = [isinstance(layer.cache, RecurrentCacheSpec) for layer in self.layers]
        if all(recurrent):
            raise ValueError("a model without any attention layer is not supported")
        if windows and any(recurrent):
            raise ValueError("sliding windows beside recurrent layers are not supported")
        if len({rope.length_rule for rope in self._ropes} - {None}) > 1:
            raise ValueError(
                "layers whose RoPEs depend on the length in different ways are not supported"
            )

    @cached_property
    def cache_groups(self) -> CacheGroups:
        caches = [layer.cache for layer in self.layers]
        if self.mtp is None:
            return CacheGroups.of(caches, self.tp)
        groups = CacheGroups.of([*caches, self.mtp.cache], self.tp)
        return replace(groups, indexes=groups.indexes[:-1], mtp=groups.indexes[-1])

    @property
    def unused_towers(self) -> tuple[str, ...]:
        return tuple(name for name in self.towers if not (name == MTP and self.mtp))

    @property
    def is_quantized(self) -> bool:
        return self.weight_format != DENSE

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, ExpertsSpec) for layer in self.layers)

    def is_in_unused_module(self, name: str) -> bool:
        """For the name of a tensor, or of an adapter's, with any checkpoint's prefix."""
        name = usual_name(name).removeprefix("model.")
        return any(name.startswith(f"{module}.") for module in self.unused_modules)

    def rope_scale(self, length: Any) -> Any:
        """The `rope_scale` of a sequence of this length, which serves all layers."""
        return self._length_rope.rope_scale(length)

    @property
    def rope_switch_len(self) -> int | None:
        """A sequence that grows past this is computed again, with a new `rope_scale`."""
        return self._length_rope.switch_len

    def with_layers(self, layers: Iterable[LayerSpec]) -> Self:
        return replace(self, layers=tuple(layers))

    def with_mixers(self, **changes: Any) -> Self:
        """Change fields of every layer's mixer."""
        return self.with_layers(layer.with_mixer(**changes) for layer in self.layers)

    def with_mlps(self, **changes: Any) -> Self:
        """Change fields of every layer's MLP."""
        return self.with_layers(layer.with_mlp(**changes) for layer in self.layers)

    @cached_property
    def _length_rope(self) -> Rope:
        """A RoPE that depends on the sequence's length, if any does."""
        return next((rope for rope in self._ropes if rope.length_rule), self._ropes[0])

    @property
    def _ropes(self) -> list[Rope]:
        return [layer.rope for layer in self.layers if layer.rope]
