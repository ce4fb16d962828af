"""A safetensors checkpoint, read by the rules. A missing or unexplained tensor is an error."""

import logging
from dataclasses import replace

import numpy as np

from jaxmind.checkpoint.rules import (
    EMBEDDING,
    HEAD,
    draft_prefixes,
    has_stacked_experts,
    mtp_weight_rules,
    weight_rules,
)
from jaxmind.checkpoint.safetensors_reader import SafetensorsReader
from jaxmind.checkpoint.source import Source
from jaxmind.layers.formats import looks_quantized
from jaxmind.layers.formats.base import HostWeight, OnlineFormat, StoredWeight, TensorKind
from jaxmind.layers.formats.dense import DenseArray, DenseTensor, TransposedTensor
from jaxmind.layers.rules import Rule, Shape, stack_rows
from jaxmind.layers.shard_layout import PADDING, ShardLayout, take
from jaxmind.models.mtp import is_mtp_tensor, mtp_prefix
from jaxmind.models.multimodal import is_in_tower, stored_namer
from jaxmind.models.spec import ModelSpec
from jaxmind.validation import some

logger = logging.getLogger(__name__)

# Value heads and multi-token prediction read the model's hidden states, and change no logit.
_AUXILIARY_HEADS = ("v_head.", "value_head.", "mtp.", "model.mtp")


class HuggingFaceCheckpoint:
    """Opening checks every name and shape, so a wrong checkpoint fails before it is loaded.
    Its own `spec` lacks any head that the files lack."""

    def __init__(self, source: Source, spec: ModelSpec) -> None:
        self.reader, self.spec = SafetensorsReader(source, with_mtp=bool(spec.mtp)), spec
        found = {
            name: shape
            for name, shape in self.reader.shapes.items()
            if not (name.endswith("inv_freq") or is_in_tower(name, spec.towers))
        }
        stacked = has_stacked_experts(found)
        self._usual_rules = weight_rules(replace(spec, tied_head=False, mtp=None), stacked=stacked)
        self.rules = dict(self._usual_rules)
        if "embed_tokens.weight" in found:  # Saved from AutoModel, which has no outer module.
            self.rules = {
                path: rule.renamed(lambda name: name.removeprefix("model."))
                for path, rule in self.rules.items()
            }
        elif spec.towers:
            stored_name = stored_namer(found)
            self.rules = {path: rule.renamed(stored_name) for path, rule in self.rules.items()}
        if spec.mtp:
            found |= self._find_mtp()
        self._quantized = self._find_quantized(found)
        [head] = self.rules[HEAD].sources
        if spec.ties_missing_head and head not in found and head not in self._quantized:
            self.spec = replace(self.spec, tied_head=True)
        if self.spec.tied_head:
            self._tie_head(found)
        self.paths = list(self.rules)
        self._check(found)

    def read(self, path: str) -> HostWeight:
        rule = self.rules[path]
        parts = [self._decode(self._stored(rule, name)) for name in rule.sources]
        return _fuse(parts, rule)

    def read_part(self, path: str, part: ShardLayout) -> HostWeight | None:
        """`read` and `select`, which leaves the rest of the tensors unread."""
        rule = self.rules[path]
        numbers, firsts = rule.number_rows()
        wanted = take(numbers, part.rows, axis=0)
        needed = np.unique(wanted[wanted > 0])
        # Every source gives a row, since together they decide the format, alike in all processes.
        is_unneeded = np.diff(np.searchsorted(needed, firsts), append=len(needed)) == 0
        needed = np.union1d(needed, firsts[is_unneeded])
        by_source = np.split(needed, np.searchsorted(needed, firsts[1:]))
        pieces = []
        for name, rows, first in zip(rule.sources, by_source, firsts, strict=True):
            stored = self._stored(rule, name)
            tensors = {name: self.reader.map(name) for name in stored.shapes}
            if (piece := stored.decode_part(tensors, part._replace(rows=rows - first))) is None:
                return None
            pieces.append(piece)
        places = np.where(wanted > 0, np.searchsorted(needed, wanted), PADDING)
        return _fuse(pieces, replace(rule, combine=stack_rows)).rearrange(ShardLayout(places))

    def stored_names(self) -> dict[str, str]:
        """The usual name of each tensor that the model uses, with its name in these files."""
        return {
            usual: stored
            for path, rule in self.rules.items()
            for usual, stored in zip(self._usual_rules[path].sources, rule.sources, strict=True)
        }

    def _stored(self, rule: Rule, name: str) -> StoredWeight:
        dense = TransposedTensor if rule.transposed else DenseTensor
        return self._quantized.get(name) or dense(name, rule.sources[name])

    def _decode(self, stored: StoredWeight) -> HostWeight:
        return stored.decode({name: self.reader.read(name) for name in stored.shapes})

    def _find_mtp(self) -> dict[str, Shape]:
        """Adds the head's rules, and returns its tensors."""
        found = {name: shape for name, shape in self.reader.shapes.items() if is_mtp_tensor(name)}
        if (prefix := mtp_prefix(found)) is None:
            self.spec = replace(self.spec, mtp=None)
            return {}
        # Published heads may store their experts otherwise than the model's layers do.
        rules = mtp_weight_rules(self.spec, stacked=has_stacked_experts(found))
        self._usual_rules |= rules
        self.rules |= {path: rule.renamed(lambda x: prefix + x) for path, rule in rules.items()}
        return found

    def _find_quantized(self, found: dict[str, Shape]) -> dict[str, StoredWeight]:
        """The quantized matrices, each under the name that it would have if it were dense."""
        weight_format = self.spec.weight_format
        if not self.spec.is_quantized or weight_format.quantizes_at_load:
            if looks_quantized(found):
                raise ValueError(
                    "the checkpoint is quantized, and does not say how: set model_format"
                )
            return {}
        quantized = {
            name: stored
            for rule in self.rules.values()
            for name, shape in rule.sources.items()
            if rule.quantizable and (stored := weight_format.find(name, shape, found))
        }
        if not quantized:
            message = f"the checkpoint is said to be {weight_format}, and no layer of it is"
            if isinstance(weight_format, OnlineFormat):
                message += (
                    f": to quantize it, set only quantization={weight_format.name!r}, and take any "
                    "quantization_config out of its config.json"
                )
            raise ValueError(message)
        return quantized

    def _tie_head(self, found: dict[str, Shape]) -> None:
        [embedding], [head] = self.rules[EMBEDDING].sources, self.rules[HEAD].sources
        if head in found and embedding not in found:
            self.rules[EMBEDDING] = self.rules[HEAD]
        elif head in found and np.array_equal(self.reader.read(head), self.reader.read(embedding)):
            del found[head]
        elif head in found or head in self._quantized:
            logger.warning("config.json ties %s to the embedding, but it differs: using it", head)
            self.spec = replace(self.spec, tied_head=False)
            return
        del self.rules[HEAD]

    def _check(self, found: dict[str, Shape]) -> None:
        expected: dict[str, Shape] = {}
        kinds: dict[str, TensorKind] = {}
        for rule in self.rules.values():
            for name in rule.sources:
                stored = self._stored(rule, name)
                expected |= stored.shapes
                kinds |= stored.kinds
        if missing := expected.keys() - found.keys():
            raise ValueError(f"the checkpoint lacks {some(missing)}, which config.json calls for")
        self._explain({name for name in found.keys() - expected.keys() if not self._is_idle(name)})
        for name, shape in expected.items():
            if found[name] != shape:
                raise ValueError(f"{name} has shape {found[name]}, but config.json implies {shape}")
            self.reader.check_kind(name, kinds[name])

    def _explain(self, surplus: set[str]) -> None:
        prefixes = (*_AUXILIARY_HEADS, *draft_prefixes(self.spec))
        heads = {name for name in surplus if name.startswith(prefixes)}
        unlisted = surplus & self.reader.unlisted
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
        """Whether the model or the format explains a tensor that no parameter needs."""
        if self.spec.is_in_unused_module(name):
            return True
        return name.endswith(self.spec.weight_format.unused_suffixes) or self._is_zero_bias(name)

    def _is_zero_bias(self, name: str) -> bool:
        """Some quantizers give every layer a bias of zeros."""
        layer, _, kind = name.rpartition(".")
        return (
            kind == "bias"
            and f"{layer}.weight" in self._quantized
            and not self.reader.read(name).any()
        )


def _fuse(parts: list[HostWeight], rule: Rule) -> HostWeight:
    if rule.dequantized:
        return DenseArray.fuse(parts, rule.combine)
    kind = type(parts[0])
    if all(type(part) is kind for part in parts):
        if rule.experts:
            fused = kind.fuse_experts(parts, rule.experts)
        else:
            fused = kind.fuse(parts, rule.combine)
        if fused:
            return fused
    logger.warning("%s are not quantized alike, and run as one dense layer", some(rule.sources))
    return DenseArray.fuse(parts, rule.combine)
