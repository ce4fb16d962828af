"""The half of `LLM` that changes a running engine: its weights, its adapters and its sleep."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from jaxmind.checkpoint.params import Params
from jaxmind.config import EngineConfig
from jaxmind.engine.adapters import AdapterChoice, Adapters
from jaxmind.engine.client import EngineClient
from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.engine.engine_thread import PauseWhen
from jaxmind.engine.sleep import SleepMode, sleep, wake
from jaxmind.engine.weight_updater import KVChoice, WeightUpdater
from jaxmind.interrupts import uninterrupted
from jaxmind.lora_request import LoRARequest


class EngineControls:
    def __init__(
        self,
        client: EngineClient,
        adapters: Adapters,
        config: EngineConfig,
        group: ProcessGroup | None,
    ) -> None:
        self._client, self._adapters, self._group = client, adapters, group
        self._updater = WeightUpdater(client, config, group)

    @property
    def weight_version(self) -> int:
        """What new tokens are marked with. Each update adds one. A run that resumes may set it."""
        return self._updater.version

    @weight_version.setter
    def weight_version(self, version: int) -> None:
        self._client.agree("weight_version", version=repr(version))
        self._updater.set_version(version)

    @property
    def num_weight_updates(self) -> int:
        """How many times the weights have changed, whatever versions they were given."""
        return self._updater.num_updates

    @property
    def adapter_names(self) -> list[str]:
        """Those of `lora_modules` and `update_adapter`."""
        return list(self._adapters.named)

    def update_weights(
        self, params: Params, *, kv: KVChoice = "recompute", version: int | None = None
    ) -> int:
        """Copy in some or all of the weights, given as to `from_params`. Returns their version,
        which is `version`, or else one more than the last.

        Cached prefixes are dropped. Open requests go on with the new weights, from KV that is
        computed anew, or with `kv="keep"` from the KV that they have.
        """
        self._client.agree("update_weights()", kv=repr(kv), version=repr(version))
        return self._updater.update(params, kv, version)

    def abort_all(self) -> None:
        """End every open request. Each caller gets what has been generated so far, with
        `finish_reason="abort"`."""
        self._client.agree("abort_all()")
        self._client.abort_all()

    def update_adapter(
        self, name: str | None, factors: Params, lora_config: Any = None
    ) -> LoRARequest | None:
        """Copy in an adapter under this name, in place of any other. Returns a request for it.
        The name None stands for the adapter of requests that choose none, as `lora_path` does.

        `factors` is a PEFT folder, or arrays under PEFT's names with their `lora_config`. No cache
        is dropped, and an engine within one process does not pause. Open requests keep the version
        that they began with.
        """
        self._client.agree("update_adapter()", name=repr(name))
        # Fusing global arrays takes collectives, which must not fall between steps.
        with self._client.paused() if self._group else nullcontext():
            self._adapters.update(name, factors, lora_config, self._group)
        return None if name is None else LoRARequest(name)

    def remove_adapter(self, name: str | None) -> None:
        """Forget the name. The memory is freed once the adapter's open requests have ended."""
        self._adapters.remove(name)

    def adapter_version(self, lora_request: AdapterChoice = None) -> str | None:
        """Changes when the adapter that this request would take does. None for the base model."""
        adapter = self._adapters.resolve(lora_request)
        return adapter.key.hex() if adapter else None

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Open requests compute theirs again, so it always succeeds."""
        self._client.agree("reset_prefix_cache()")
        with self._client.paused(PauseWhen.CAUGHT_UP), uninterrupted():
            for core in self._client.cores:
                core.forget_prefixes()
                core.measure()
        return True

    def sleep(self, level: int = 1, mode: SleepMode = "keep") -> None:
        """Run no step until `wake`. Level 1 frees the KV pool. Level 2 frees the weights too, and
        `update_weights` must then bring them all back.

        Open requests wait, unless `mode` is "abort", or "wait" to let them finish first.
        """
        self._client.agree("sleep()", level=repr(level), mode=repr(mode))
        sleep(self._client, self._updater, level, mode)

    def wake(self, tags: Sequence[str] | None = None) -> None:
        """With `tags=["weights"]`, only take back the weights' memory, and sleep on."""
        self._client.agree("wake()", tags=repr(tags))
        wake(self._client, self._updater, tags)

    wake_up = wake  # vLLM's name.
