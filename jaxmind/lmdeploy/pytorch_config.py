"""The settings of LMDeploy's other backend. Here there is one, so they become TurboMind's."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from jaxmind.lmdeploy.engine_config import EP_REMEDY, TurbomindEngineConfig
from jaxmind.lmdeploy.keywords import Keywords
from jaxmind.lora_request import ADAPTER_PATHS
from jaxmind.validation import check_choice, check_flag, check_float, check_int

_SAME_IN_TURBOMIND = (
    *("dtype", "tp", "dp", "session_len", "max_batch_size", "max_prefill_token_num"),
    *("enable_prefix_caching", "download_dir", "revision", "quant_policy", "model_format"),
    *("enable_metrics", "hf_overrides", "language_model_only"),
)
_UNSUPPORTED = (
    *("ep", "prefill_interval", "num_cpu_blocks", "device_type", "custom_module_map"),
    *("distributed_executor_backend", "empty_init"),
)


@dataclass(slots=True)
class PytorchEngineConfig(Keywords):
    _remedies: ClassVar[Mapping[str, str]] = {
        "device_type": "JAX chooses the device, and JAX_PLATFORMS overrides it",
        "ep": EP_REMEDY,
    }

    dtype: str = "auto"
    tp: int = 1
    dp: int = 1
    _: KW_ONLY
    session_len: int | None = None
    max_batch_size: int | None = None
    cache_max_entry_count: float = 0.8
    block_size: int = 64
    num_gpu_blocks: int = 0
    max_prefill_token_num: int = 8192
    thread_safe: bool = False  # Threads may always share a pipeline.
    enable_prefix_caching: bool = False
    eager_mode: bool = False
    download_dir: str | None = None
    revision: str | None = None
    quant_policy: int = 0
    model_format: str | None = None
    enable_metrics: bool = True
    hf_overrides: dict[str, Any] | None = None
    language_model_only: bool = False
    logprobs_mode: str | None = None
    adapters: dict[str, str] | None = None  # Each name's PEFT folder or hub id.

    # These are accepted only at their defaults.
    ep: int = 1
    prefill_interval: int = 16
    num_cpu_blocks: int = 0
    device_type: str = "cuda"
    custom_module_map: None = None
    distributed_executor_backend: None = None
    empty_init: bool = False

    def __post_init__(self) -> None:
        self._refuse_changes_to(_UNSUPPORTED)
        check_float("cache_max_entry_count", self.cache_max_entry_count, 0, 0.999, open_low=True)
        check_int("num_gpu_blocks", self.num_gpu_blocks, 0)
        check_flag("thread_safe", self.thread_safe)
        check_flag("eager_mode", self.eager_mode)
        check_choice("logprobs_mode", self.logprobs_mode, (None, "raw_logprobs"))
        ADAPTER_PATHS.check("adapters", self.adapters or {})
        try:
            self.for_turbomind()
        except ValueError as error:
            raise ValueError(str(error).replace("cache_block_seq_len", "block_size")) from None

    def for_turbomind(self) -> TurbomindEngineConfig:
        return TurbomindEngineConfig(
            **{name: getattr(self, name) for name in _SAME_IN_TURBOMIND},
            cache_max_entry_count=self.num_gpu_blocks or self.cache_max_entry_count,
            cache_block_seq_len=self.block_size,
        )
