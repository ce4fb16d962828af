"""The adapters that an engine knows. All of this happens in callers' threads, without a pause.

An `Adapter` never changes. A request holds the one that its name or path stood for when it was
submitted, and the scheduler tells adapters apart by their keys alone.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from jaxmind.checkpoint.adapter_config import AdapterConfig
from jaxmind.checkpoint.adapter_factors import Factors, highest_rank, pair_factors
from jaxmind.checkpoint.adapter_files import AdapterFiles, is_folder, naming_adapter
from jaxmind.checkpoint.params import named_leaves
from jaxmind.config import EngineConfig
from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.engine.cluster.tensors import agreeing, describe
from jaxmind.lora_request import LoRARequest, check_adapter_name, check_known_adapter
from jaxmind.models.decoder import Decoder
from jaxmind.request import Adapter
from jaxmind.runtime.adapter_staging import AdapterStager
from jaxmind.runtime.adapter_store import AdapterRoom
from jaxmind.runtime.memory import explain_exhaustion
from jaxmind.validation import brief

AdapterChoice = LoRARequest | str | None

_USUAL_RANK, _USUAL_CPU_LORAS = 16, 16
_MOST_PLACES_UNASKED = 8  # Each place costs every step some time.
_REMEDY = "lower gpu_memory_utilization"


class Adapters:
    def __init__(self, declared: Decoder, config: EngineConfig) -> None:
        """Reads those that the settings name, so that a bad one fails before the weights load."""
        self.room: AdapterRoom | None = None
        self._named: dict[str | None, Adapter] = {}  # Under None, the default.
        self._reading = threading.Lock()
        # Those read from paths, by their files' stamps: all that are alive, and the latest used.
        self._from_files: WeakValueDictionary[object, Adapter] = WeakValueDictionary()
        self._recent: OrderedDict[object, Adapter] = OrderedDict()
        self._repositories: dict[str, AdapterFiles] = {}
        self._spec, self._config = declared.spec, config
        if not config.uses_lora:
            return
        modules = config.lora_modules or {}
        factors = {}
        for path in dict.fromkeys(filter(None, [config.lora_path, *modules.values()])):
            with naming_adapter(path):
                factors[path] = self._find(path).factors(self._spec)
        self.room = AdapterRoom(
            places=config.max_loras or min(max(len(factors), 1), _MOST_PLACES_UNASKED),
            max_rank=config.max_lora_rank
            or max([_USUAL_RANK, *map(highest_rank, factors.values())]),
            slots=config.slots,
        )
        self._stager, staged = AdapterStager(declared, self.room), {}
        for path in list(factors):
            with naming_adapter(path):
                staged[path] = self._stager.stage(factors.pop(path))
        paths = [(None, config.lora_path), *modules.items()]
        self._named = {name: staged[path] for name, path in paths if path}

    @property
    def default(self) -> Adapter | None:
        """For requests that choose none."""
        return self._named.get(None)

    @property
    def named(self) -> dict[str, Adapter]:
        return {name: each for name, each in self._named.copy().items() if name is not None}

    def by_key(self, key: bytes) -> Adapter:
        """One that is still in use. Processes name adapters to each other in this way."""
        return self._stager.staged[key]

    def resolve(self, choice: object) -> Adapter | None:
        if choice is None:
            return self.default
        if not isinstance(choice, LoRARequest | str):
            raise ValueError(
                f"lora_request={brief(choice)} is invalid: use a jaxmind.LoRARequest or a name"
            )
        if isinstance(choice, str):
            return self._by_name(choice)
        if choice.lora_path is None:
            return self._by_name(choice.lora_name)
        self._check_enabled()
        with naming_adapter(repr(choice.lora_name)):
            return self._by_path(choice.lora_path)

    def resolve_each(self, choices: object, count: int) -> list[Adapter | None]:
        """From one choice for all of `count` prompts, or one for each."""
        if not isinstance(choices, list | tuple):
            return [self.resolve(choices)] * count
        if len(choices) != count:
            raise ValueError(
                f"{len(choices)} of lora_request for {count} prompts: give one, or one each"
            )
        resolved: dict[object, Adapter | None] = {}
        for choice in choices:
            if not isinstance(choice, AdapterChoice) or choice not in resolved:
                resolved[choice] = self.resolve(choice)
        return [resolved[choice] for choice in choices]

    def update(
        self, name: str | None, factors: Any, lora_config: object, group: ProcessGroup | None = None
    ) -> None:
        """From a tree of arrays with its config, or from a path."""
        self._check_enabled()
        together = partial(agreeing, group, "update_adapter()")
        with naming_adapter(repr(None if name is None else check_adapter_name("name", name))):
            paired = None
            with together() as facts:
                facts["giving a folder"] = from_files = is_folder(factors, lora_config)
                if not from_files:
                    leaves = named_leaves(factors)
                    paired = pair_factors(leaves, AdapterConfig(lora_config), self._spec)
                    facts |= _describe(paired) if group else {}
            with together() as facts, explain_exhaustion("the adapter", _REMEDY):
                adapter = self._by_path(factors) if paired is None else self._stager.stage(paired)
                facts["the adapter's values"] = adapter.key
            self._named[name] = adapter

    def remove(self, name: str | None) -> None:
        if name is not None:
            self._by_name(check_adapter_name("name", name))
        self._named.pop(name, None)

    def clear(self) -> None:
        self._named.clear()
        self._recent.clear()

    def _check_enabled(self) -> None:
        if self.room is None:
            raise ValueError("adapters need an engine that was created with enable_lora=True")

    def _by_name(self, name: str) -> Adapter:
        check_known_adapter(name, named := self.named)
        return named[name]

    def _by_path(self, path: str | os.PathLike[str]) -> Adapter:
        with self._reading:
            files = self._find(path)
            if (adapter := self._from_files.get(stamp := files.stamp())) is None:
                adapter = self._from_files[stamp] = self._stager.stage(files.factors(self._spec))
            self._recent[stamp] = adapter
            self._recent.move_to_end(stamp)
            if len(self._recent) > (self._config.max_cpu_loras or _USUAL_CPU_LORAS):
                self._recent.popitem(last=False)
            return adapter

    def _find(self, path: str | os.PathLike[str]) -> AdapterFiles:
        """The hub is asked once about each repository."""
        if known := self._repositories.get(os.fspath(path)):
            return known
        files = AdapterFiles.find(path, self._config.download_dir)
        if files.source.repo:
            self._repositories[files.source.repo] = files
        return files


def _describe(paired: Mapping[str, Factors]) -> dict[str, Any]:
    arrays = {
        f"{name}.lora_{letter}": array
        for name in sorted(paired)
        for letter, array in zip("AB", paired[name][:2], strict=True)
    }
    return describe(arrays) | {f"the scale of {x}": float(paired[x].scale) for x in paired}
