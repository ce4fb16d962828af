"""The engine's settings. Every entry point translates its own into one EngineConfig."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from jaxmind.lora_request import ADAPTER_PATH, ADAPTER_PATHS
from jaxmind.seeds import SEED
from jaxmind.setting_kinds import BOOLEAN, MAPPING, TEXT, Kind, integer, number, one_of, optional
from jaxmind.settings import check_settings, setting, settings_of, values_where
from jaxmind.speculative_config import SPECULATIVE_CONFIG, SpeculativeConfig
from jaxmind.validation import brief, check_int, check_names
from jaxmind.vllm_keywords import engine_settings

_MAX_COUNT = 2**31 - 2  # The device counts in int32, and needs room for one more.
_FRACTION = number(0, 1, open_low=True)
# Adapters show by their content in fingerprints, and by their arrays' shapes in programs' names.
_LORA: dict[str, Any] = {
    "changes_results": False,
    "shapes_programs": False,
    "pipeline_keyword": True,
}


def _check_function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise ValueError(f"{name}={brief(value)} is invalid: use one JAX function")
    return value


def _check_place(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name}={brief(value)} is invalid: use a folder or a hub id")
    return os.fspath(value)


def _check_layers(name: str, layers: Any) -> tuple[int, ...]:
    if not isinstance(layers, list | tuple | range):
        raise ValueError(f"{name}={brief(layers)} is invalid: use a list")
    return tuple(dict.fromkeys(check_int(name, layer) for layer in layers))


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """`Setting` explains the roles that a field can declare."""

    max_num_batched_tokens: int = setting(
        16384,
        integer(1),
        "Tokens in one step; longer prompts are chunked.",
        lmdeploy_name="max_prefill_token_num",
        none_is_default=True,
        changes_results=False,
    )
    max_num_seqs: int = setting(
        512,
        integer(1),
        "Sequences running at once.",
        lmdeploy_name="max_batch_size",
        none_is_default=True,
        changes_results=False,
    )
    max_model_len: int | None = setting(
        4096,
        optional(integer(2, _MAX_COUNT)),
        "Limit on prompt plus output, in tokens.",
        lmdeploy_name="session_len",
        command_default="the model's context",
        always_stored=True,
    )
    gpu_memory_utilization: float = setting(
        0.9,
        _FRACTION,
        "Share of each GPU's memory to use in all.",
        lmdeploy_name="cache_max_entry_count",
        changes_results=False,
    )
    tensor_parallel_size: int = setting(
        1,
        integer(1),
        "Devices to shard the model over.",
        lmdeploy_name="tp",
        changes_results=False,
    )
    enable_expert_parallel: bool = setting(
        False,
        BOOLEAN,
        "Give each device whole experts, not a slice of every one.",
        none_is_default=True,
        changes_results=False,
        shapes_programs=False,  # It shows in the placement, which is part of each name.
        pipeline_keyword=True,
    )
    enforce_eager: bool = setting(
        False,
        BOOLEAN,
        "Skip warm-up and CUDA graphs.",
        shapes_programs=False,  # It is a compiler option, and those are part of each name.
        changes_results=False,
        pipeline_keyword=True,
    )
    kvcache_block_size: int = setting(
        256,
        integer(16, multiple_of=16),
        "Tokens in a KV block, a multiple of 16.",
        lmdeploy_name="cache_block_seq_len",
        changes_results=False,
    )
    num_kvcache_blocks: int | None = setting(
        None,
        optional(integer(1, _MAX_COUNT)),
        "Usable KV blocks; by default, as many as fit.",
        lmdeploy_name="cache_max_entry_count",
        changes_results=False,
        sizes_pool=True,
    )
    enable_prefix_caching: bool = setting(
        True,
        BOOLEAN,
        "Reuse the KV pages of earlier requests.",
        none_is_default=True,
        changes_results=False,
        shapes_programs=False,
    )
    dtype: str = setting(
        "auto",
        one_of("auto", "float32", "bfloat16", "float16"),
        "auto, float32, bfloat16 or float16.",
        always_stored=True,
    )
    kernel_backend: str = setting(
        "auto",
        one_of("auto", "hopper", "portable", "xla"),
        "auto, hopper, portable or xla.",
        changes_results=False,
        pipeline_keyword=True,
    )
    load_format: str = setting(
        "auto",
        one_of("auto", "safetensors", "dummy"),
        "auto, safetensors, or dummy for random weights.",
        changes_results=False,
        shapes_programs=False,
        pipeline_keyword=True,
    )
    model_format: str | None = setting(
        None,
        one_of(None, "hf", "awq", "gptq", "compressed-tensors", "fp8", "mxfp4"),
        "hf, awq, gptq, compressed-tensors, fp8 or mxfp4; by default, as declared.",
        always_stored=True,
    )
    quantization: str | None = setting(
        None,
        one_of(None, "fp8", "mxfp4"),
        "fp8 quantizes a dense model as it is loaded, and mxfp4 its experts.",
        shapes_programs=False,  # It shows in the model's spec, which is part of each name.
        pipeline_keyword=True,
    )
    async_scheduling: bool = setting(
        True,
        BOOLEAN,
        "Prepare the next step while this one runs.",
        lmdeploy_name="async_",
        changes_results=False,
        shapes_programs=False,
    )
    decode_burst: int | None = setting(
        None,
        optional(integer(1, 64)),
        "Tokens decoded per dispatch; by default, by device.",
        shapes_programs=False,  # Only `decode` depends on it, and has it in its own name.
        changes_results=False,
        pipeline_keyword=True,
    )
    speculative_config: SpeculativeConfig | None = setting(
        None,
        optional(SPECULATIVE_CONFIG),
        'Speculative decoding, such as {"method": "suffix", "num_speculative_tokens": 4}.',
        shapes_programs=False,  # The programs that hold the drafter have it in their own names.
        changes_results=False,
        pipeline_keyword=True,
    )
    revision: str | None = setting(
        None,
        optional(TEXT),
        "Branch, tag or commit of a hub model.",
        changes_results=False,
        shapes_programs=False,
    )
    download_dir: str | None = setting(
        None,
        optional(TEXT),
        "Folder that caches hub downloads.",
        changes_results=False,
        shapes_programs=False,
    )
    trust_remote_code: bool = setting(
        False,
        BOOLEAN,
        "Let the repository's tokenizer code run.",
        always_stored=True,
        shapes_programs=False,
        pipeline_keyword=True,
    )
    data_parallel_size: int = setting(
        1,
        integer(1),
        "Replicas of the model, each on its own devices.",
        lmdeploy_name="dp",
        changes_results=False,
    )
    devices: Sequence[int] | None = setting(
        None,
        # `_check_devices` checks it, against the number of devices that the sizes need.
        Kind(lambda _name, devices: devices, int, is_list=True),
        "A device to use, by its index in JAX's list.",
        changes_results=False,
    )
    kvcache_memory_fraction: float | None = setting(
        None,
        optional(_FRACTION),
        "Size the KV pool as this share of the memory that the weights leave.",
        lmdeploy_name="cache_max_entry_count",
        changes_results=False,
        sizes_pool=True,
    )
    kv_cache_memory_bytes: int | None = setting(
        None,
        optional(integer(1)),
        "Size the KV pool in bytes, on each device.",
        changes_results=False,
        sizes_pool=True,
    )
    num_tokens_per_iter: int = setting(
        0,
        integer(0),
        "Spread prompts over steps of this many tokens.",
        changes_results=False,
        shapes_programs=False,
    )
    max_prefill_iters: int | None = setting(
        None,
        optional(integer(1, _MAX_COUNT)),
        "Most steps to spread a backlog of prompts over.",
        changes_results=False,
        shapes_programs=False,
    )
    allow_long_max_model_len: bool = setting(
        False, BOOLEAN, "Let max_model_len pass the model's context.", always_stored=True
    )
    rope_scaling_factor: float = setting(
        0.0, number(0, 1e6), "Replace the RoPE scaling with dynamic NTK.", always_stored=True
    )
    use_logn_attn: bool = setting(
        False, BOOLEAN, "Scale queries past the trained length by LogN.", always_stored=True
    )
    hf_overrides: Mapping[str, Any] | None = setting(
        None, optional(MAPPING), "Changes to the model's config.json.", always_stored=True
    )
    quant_policy: int = setting(
        0,
        one_of(0, 4, 8),
        "Bits for each value in the KV cache: 8, 4, or 0 for the dtype's.",
        always_stored=True,
    )
    generation_config: str = setting(
        "auto",
        one_of("auto", "none", "vllm"),  # vLLM's word for none is "vllm".
        "auto takes sampling defaults from generation_config.json; none does not.",
        always_stored=True,
        shapes_programs=False,
    )
    parse_special_tokens: bool = setting(
        False,
        BOOLEAN,
        "Read a special token's spelling in a user or tool message as that token.",
        always_stored=True,
        shapes_programs=False,
        pipeline_keyword=True,
    )
    mix_prompt_into_seed: bool = setting(
        True,
        BOOLEAN,
        "Under one seed, each prompt gets its own noise.",
        always_stored=True,
        shapes_programs=False,
        pipeline_keyword=True,
    )
    enable_lora: bool = setting(
        False, BOOLEAN, "Make room for LoRA adapters.", none_is_default=True, **_LORA
    )
    lora_path: str | None = setting(
        None, optional(ADAPTER_PATH), "An adapter for every request that chooses no other.", **_LORA
    )
    lora_modules: Mapping[str, str] | None = setting(
        None, optional(ADAPTER_PATHS), "NAME=PATH of an adapter that requests may choose.", **_LORA
    )
    max_loras: int | None = setting(
        None,
        optional(integer(1, 256)),
        "Adapters in one batch; by default those named, from 1 to 8.",
        **_LORA,
    )
    max_lora_rank: int | None = setting(
        None,
        optional(integer(1, 1024)),
        "Highest rank of an adapter; by default 16, or that of those named.",
        **_LORA,
    )
    max_cpu_loras: int | None = setting(None, optional(integer(1)), **_LORA)
    # vLLM's, for Python callers. They have no flags.
    seed: int | None = setting(
        None,
        optional(SEED),
        changes_results=False,  # It only fixes draws that would otherwise be arbitrary.
        shapes_programs=False,
    )
    tokenizer: str | None = setting(None, optional(Kind(_check_place)), shapes_programs=False)
    tokenizer_revision: str | None = setting(None, optional(TEXT), shapes_programs=False)
    skip_tokenizer_init: bool = setting(False, BOOLEAN, shapes_programs=False)
    disable_log_stats: bool = setting(True, BOOLEAN, changes_results=False, shapes_programs=False)
    # Hooks, traced into the compiled steps. They are for Python callers, and have no flags.
    logits_processor: Callable[..., Any] | None = setting(
        None,
        optional(Kind(_check_function)),
        shapes_programs=False,  # The programs that hold it are stored under their lowered text.
    )
    hidden_layers: Sequence[int] = setting((), Kind(_check_layers), changes_results=False)
    enable_return_routed_experts: bool = setting(False, BOOLEAN, changes_results=False)

    # The names that messages use for these fields. A subclass sets LMDeploy's.
    aliases: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        check_settings(self)
        if self.max_prefill_iters and not self.num_tokens_per_iter:
            raise ValueError("max_prefill_iters needs num_tokens_per_iter: set that too")
        if self.skip_tokenizer_init and (self.tokenizer or self.tokenizer_revision):
            raise ValueError("skip_tokenizer_init loads no tokenizer: leave it out, or name none")
        for name in ("max_loras", "max_lora_rank", "max_cpu_loras"):
            if getattr(self, name) and not self.uses_lora:
                raise ValueError(f"{name} needs enable_lora: set that too, or leave it out")
        if len(sizes := self.pool_settings) > 1:
            raise ValueError(f"{' and '.join(sizes)} clash: give one")
        if self.devices is not None:
            self._check_devices(self.devices)

    def _check_devices(self, devices: object) -> None:
        count = self.tensor_parallel_size * self.data_parallel_size
        if isinstance(devices, list | tuple | range):
            different = {check_int("devices", index, 0) for index in devices}
            if len(devices) == len(different) == count:
                return
        remedy = f"list {count} different indexes, tensor_parallel_size x data_parallel_size"
        raise ValueError(f"devices={brief(devices)} is invalid: {self.with_aliases(remedy)}")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """The keywords may also be vLLM's or nano-vllm's."""
        settings = engine_settings(keywords)
        check_names(settings, settings_of(cls), "engine setting")
        return cls(**settings)

    @property
    def uses_lora(self) -> bool:
        return bool(self.enable_lora or self.lora_path or self.lora_modules)

    @property
    def pool_settings(self) -> list[str]:
        """The names of the settings that have been given to size the KV pool."""
        sizes = values_where(self, lambda each: each.sizes_pool)
        return [name for name, size in sizes.items() if size]

    @property
    def pool_sized_by(self) -> str:
        """The setting that decides the KV pool's size, whether given or by default."""
        return next(iter(self.pool_settings), "gpu_memory_utilization")

    @property
    def slots(self) -> int:
        """Sequences that can run at once: each needs a token of every step's budget."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @classmethod
    def with_aliases(cls, message: str) -> str:
        """`message`, with these fields under the names that the user knows."""
        return re.sub(r"\w+", lambda word: cls.aliases.get(word[0], word[0]), message)
