"""A safetensors checkpoint, read by the rules. A missing or unexplained tensor is an error."""

import logging
import math
from dataclasses import replace

import numpy as np

from jaxmind.checkpoint.int4 import Int4Matrix, Weight
from jaxmind.checkpoint.int4_formats import PackedLayer, is_packed
from jaxmind.checkpoint.rules import (
    EMBEDDING,
    HEAD,
    Rule,
    Shape,
    has_stacked_experts,
    is_matmul,
    weight_rules,
)
from jaxmind.checkpoint.safetensors_reader import SafetensorsReader
from jaxmind.checkpoint.source import Source
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import some

logger = logging.getLogger(__name__)

# Value heads and multi-token prediction read the model's hidden states, and change no logit.
_AUXILIARY_HEADS = ("v_head.", "value_head.", "mtp.", "model.mtp")


class HuggingFaceCheckpoint:
    """Opening checks every name and shape, so a wrong checkpoint fails before it is loaded."""

    def __init__(self, source: Source, spec: ModelSpec) -> None:
        self._reader, self.spec = SafetensorsReader(source), spec
        found = {
            name: x for name, x in self._reader.shapes.items() if not name.endswith("inv_freq")
        }
        stacked = has_stacked_experts(found)
        self._rules = weight_rules(replace(spec, tied_head=False), stacked=stacked)
        if "embed_tokens.weight" in found:  # Saved from AutoModel, which has no outer module.
            self._rules = {path: _without_outer_module(x) for path, x in self._rules.items()}
        self._packed = self._find_packed(found)
        if spec.tied_head:
            self._tie_head(found)
        self.paths = list(self._rules)
        self._check(found)

    def read(self, path: str) -> Weight:
        rule = self._rules[path]
        parts = [self._read_source(name) for name in rule.sources]
        packed = [part for part in parts if isinstance(part, Int4Matrix)]
        if len(packed) == len(parts) and all(_same_order(packed[0], part) for part in packed):
            block = math.gcd(*(part.group_size for part in packed))
            first, *others = (part.with_group_size(block) for part in packed)
            return first.map_rows(rule.combine, *others)
        if packed:
            logger.warning(
                "%s are not quantized alike, and run as one dense layer", some(rule.sources)
            )
        dense = [part.dequantize() if isinstance(part, Int4Matrix) else part for part in parts]
        if len({part.dtype for part in dense}) > 1:
            dense = [part.astype(np.float32) for part in dense]
        return rule.combine(*dense)

    def _read_source(self, name: str) -> Weight:
        if layer := self._packed.get(name):
            return layer.decode({tensor: self._reader.read(tensor) for tensor in layer.shapes})
        return self._reader.read(name)

    def _find_packed(self, found: dict[str, Shape]) -> dict[str, PackedLayer]:
        """By the name of the dense weight that each stands for."""
        if not (declared := self.spec.quantization):
            if any(name.endswith((".qweight", ".weight_packed")) for name in found):
                raise ValueError(
                    "the checkpoint is quantized, and does not say how: set model_format"
                )
            return {}
        packed = {
            name: PackedLayer(declared, layer, shape, found)
            for path, rule in self._rules.items()
            for name, shape in rule.sources.items()
            if is_matmul(path) and is_packed(declared, layer := name.removesuffix(".weight"), found)
        }
        if not packed:
            raise ValueError(
                f"the checkpoint is said to be {declared.method}, and no layer of it is"
            )
        return packed

    def _tie_head(self, found: dict[str, Shape]) -> None:
        [embedding], [head] = self._rules[EMBEDDING].sources, self._rules[HEAD].sources
        if head in found and embedding not in found:
            self._rules[EMBEDDING] = self._rules[HEAD]
        elif head in found and np.array_equal(
            self._reader.read(head), self._reader.read(embedding)
        ):
            del found[head]
        elif head in found or head in self._packed:
            logger.warning("config.json ties %s to the embedding, but it differs: using it", head)
            self.spec = replace(self.spec, tied_head=False)
            return
        del self._rules[HEAD]

    def _check(self, found: dict[str, Shape]) -> None:
        expected: dict[str, Shape] = {}
        for name, shape in (item for rule in self._rules.values() for item in rule.sources.items()):
            expected |= self._packed[name].shapes if name in self._packed else {name: shape}
        if missing := expected.keys() - found.keys():
            raise ValueError(f"the checkpoint lacks {some(missing)}, which config.json calls for")
        self._explain({name for name in found.keys() - expected.keys() if not self._is_idle(name)})
        integers = {name for layer in self._packed.values() for name in layer.integers}
        for name, shape in expected.items():
            if found[name] != shape:
                raise ValueError(f"{name} has shape {found[name]}, but config.json implies {shape}")
            self._reader.check_kind(name, "integers" if name in integers else "floats")

    def _explain(self, surplus: set[str]) -> None:
        heads = {name for name in surplus if name.startswith(_AUXILIARY_HEADS)}
        unlisted = surplus & self._reader.unlisted
        if unexplained := surplus - heads - unlisted:
            has_adapter = any("lora_" in name for name in unexplained)
            remedy = "merge the adapter" if has_adapter else "correct it, or remove those tensors"
            raise ValueError(
                f"the checkpoint has {some(unexplained)}, which config.json does not explain: "
                f"{remedy}"
            )
        if heads:
            logger.warning("Not using %s: auxiliary heads do not change the logits", some(heads))
        if unlisted := unlisted - heads:
            logger.warning(
                "Not using %s, which neither the index nor config.json calls for", some(unlisted)
            )

    def _is_idle(self, name: str) -> bool:
        """Some quantizers give every layer a bias of zeros."""
        layer, _, kind = name.rpartition(".")
        return (
            kind == "bias"
            and f"{layer}.weight" in self._packed
            and not self._reader.read(name).any()
        )


def _without_outer_module(rule: Rule) -> Rule:
    sources = {name.removeprefix("model."): shape for name, shape in rule.sources.items()}
    return replace(rule, sources=sources)


def _same_order(a: Int4Matrix, b: Int4Matrix) -> bool:
    return (
        a.order is b.order
        if a.order is None or b.order is None
        else np.array_equal(a.order, b.order)
    )
