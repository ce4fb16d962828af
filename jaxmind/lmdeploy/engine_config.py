"""TurboMind's settings, and their translation into an EngineConfig."""

import logging
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from enum import IntEnum
from typing import Any, ClassVar

from jaxmind.config import EngineConfig
from jaxmind.lmdeploy.keywords import Keywords
from jaxmind.settings import lmdeploy_names, names_where
from jaxmind.validation import check_choice, check_flag, check_float, check_int

logger = logging.getLogger(__name__)

# EngineConfig's fields that TurboMind has no name for. `Engine` and `pipeline` take them.
OWN_SETTINGS = names_where(EngineConfig, lambda each: each.pipeline_keyword)
EP_REMEDY = "set tp, and give pipeline enable_expert_parallel=True"

_BATCH_SIZES = {"A100": 384, "A800": 384, "H100": 1024, "H800": 1024, "H200": 1024, "L20Y": 1024}
_UNSUPPORTED = (
    *("cp", "ep", "device_num", "outer_dp_size", "mlp_tp_size", "mlp_dp_size"),
    *("attn_tp_size", "attn_cp_size", "attn_dp_size"),
    *("nnodes", "node_rank", "dist_init_addr", "communicator", "cache_chunk_size", "empty_init"),
    *("gemm_input_dtype", "moe_a2a_backend", "cache_checkpoint_interval"),
    *("cache_prompt", "cache_prompt_boundary_skip", "cache_generation"),
)


class QuantPolicy(IntEnum):
    """The values of `quant_policy`."""

    NONE = 0
    INT4 = 4
    INT8 = 8


@dataclass(slots=True)
class TurbomindEngineConfig(Keywords):
    _synonyms: ClassVar[Mapping[str, str]] = lmdeploy_names(EngineConfig)
    _remedies: ClassVar[Mapping[str, str]] = {
        "ep": EP_REMEDY,
        "gemm_input_dtype": "use dtype, or give pipeline quantization='fp8'",
        "empty_init": "use LLM.from_params and update_weights",
    }

    dtype: str = "auto"
    model_format: str | None = None
    tp: int = 1
    dp: int = 1
    _: KW_ONLY
    session_len: int | None = None
    max_batch_size: int | None = None
    cache_max_entry_count: float = 0.8
    cache_block_seq_len: int = 64
    enable_prefix_caching: bool = False
    quant_policy: int = 0
    rope_scaling_factor: float = 0.0
    use_logn_attn: bool = False
    download_dir: str | None = None
    revision: str | None = None
    max_prefill_token_num: int = 8192
    num_tokens_per_iter: int = 0
    max_prefill_iters: int = 1
    async_: int = 1
    devices: list[int] | None = None
    hf_overrides: dict[str, Any] | None = None
    enable_metrics: bool = True
    language_model_only: bool = False  # Nothing else is ever loaded.

    # These are accepted only at their defaults.
    cp: int = 1
    ep: int = 1
    device_num: int | None = None
    outer_dp_size: int | None = None
    attn_tp_size: int | None = None
    attn_cp_size: int | None = None
    attn_dp_size: int | None = None
    mlp_tp_size: int | None = None
    mlp_dp_size: int | None = None
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: str | None = None
    communicator: str = "nccl"
    cache_chunk_size: int = -1
    empty_init: bool = False
    gemm_input_dtype: str | None = None
    moe_a2a_backend: str = "auto"
    cache_checkpoint_interval: int = 4096
    cache_prompt: str = "auto"
    cache_prompt_boundary_skip: int = 1
    cache_generation: str = "auto"

    def __post_init__(self) -> None:
        self._refuse_changes_to(_UNSUPPORTED)
        check_choice("async_", self.async_, (0, 1))
        check_flag("enable_metrics", self.enable_metrics)
        check_flag("language_model_only", self.language_model_only)
        check_float("cache_max_entry_count", self.cache_max_entry_count, 0, 1e9, open_low=True)
        check_int("max_prefill_token_num", self.max_prefill_token_num, 0, 2**24)
        check_int("num_tokens_per_iter", self.num_tokens_per_iter, 0)
        check_int("max_prefill_iters", self.max_prefill_iters, 1)
        check_int("tp", self.tp, 1)
        if self.max_batch_size is not None:
            check_int("max_batch_size", self.max_batch_size, 1)
        self._shared_settings(self.max_batch_size or 1)  # EngineConfig checks the rest.

    def engine_config(self, device_kind: str, own: Mapping[str, Any]) -> EngineConfig:
        """`own` has values for any of OWN_SETTINGS."""
        if self.max_prefill_iters > 1 and not self.num_tokens_per_iter:
            logger.warning("max_prefill_iters follows session_len until num_tokens_per_iter is set")
        by_device = next((n for name, n in _BATCH_SIZES.items() if name in device_kind), 128)
        shared = self._shared_settings(self.max_batch_size or by_device)
        return replace(shared, **own)

    def _shared_settings(self, batch_size: int) -> EngineConfig:
        count = self.cache_max_entry_count  # Below 1 a share of the memory, and otherwise pages.
        per_step = self.max_prefill_token_num + batch_size
        try:
            return _Aliased(
                dtype=self.dtype,
                model_format=self.model_format,
                quant_policy=self.quant_policy,
                tensor_parallel_size=self.tp,
                data_parallel_size=self.dp,
                devices=self.devices,
                max_model_len=self.session_len,
                allow_long_max_model_len=True,
                max_num_seqs=batch_size,
                gpu_memory_utilization=1.0,
                kvcache_memory_fraction=count if count < 1 else None,
                num_kvcache_blocks=int(count) or None,
                kvcache_block_size=self.cache_block_seq_len,
                enable_prefix_caching=self.enable_prefix_caching,
                max_num_batched_tokens=math.ceil(per_step / self.tp) * self.tp,
                num_tokens_per_iter=self.num_tokens_per_iter or self.max_prefill_token_num,
                max_prefill_iters=self.max_prefill_iters if self.num_tokens_per_iter else None,
                async_scheduling=bool(self.async_),
                rope_scaling_factor=self.rope_scaling_factor,
                use_logn_attn=self.use_logn_attn,
                hf_overrides=self.hf_overrides,
                download_dir=self.download_dir,
                revision=self.revision,
            )
        except ValueError as error:
            raise ValueError(_Aliased.with_aliases(str(error))) from None


class _Aliased(EngineConfig):
    """An EngineConfig whose messages use TurboMind's names."""

    aliases: ClassVar[Mapping[str, str]] = lmdeploy_names(EngineConfig)
