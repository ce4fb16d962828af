"""The engine's settings. Every front door translates its own into one EngineConfig."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

from jaxmind.validation import (
    brief,
    check_choice,
    check_flag,
    check_float,
    check_int,
    check_names,
    store_plain_numbers,
)


def setting(default: Any, description: str) -> Any:
    """A dataclass field whose description becomes the help of its command-line flag."""
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    max_num_batched_tokens: int = setting(16384, "Tokens in one step; longer prompts are chunked.")
    max_num_seqs: int = setting(512, "Sequences running at once.")
    max_model_len: int | None = setting(4096, "Limit on prompt plus output, in tokens.")
    gpu_memory_utilization: float = setting(0.9, "Share of each GPU's memory to use in all.")
    tensor_parallel_size: int = setting(1, "Devices to shard the model over, 1 to 8.")
    enforce_eager: bool = setting(False, "Skip warm-up and CUDA graphs.")
    kvcache_block_size: int = setting(256, "Tokens in a KV page, a multiple of 16.")
    num_kvcache_blocks: int | None = setting(None, "Usable KV pages; by default, as many as fit.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV pages of earlier requests.")
    dtype: str = setting("auto", "auto, float32, bfloat16 or float16.")
    kernel_backend: str = setting("auto", "auto, hopper, portable or xla.")
    load_format: str = setting("auto", "auto, safetensors, or dummy for random weights.")
    model_format: str | None = setting(
        None, "hf, awq, gptq or compressed-tensors; by default, as declared."
    )
    async_scheduling: bool = setting(True, "Prepare the next step while this one runs.")
    decode_burst: int | None = setting(None, "Tokens decoded per dispatch; by default, by device.")
    revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    download_dir: str | None = setting(None, "Folder that caches hub downloads.")
    trust_remote_code: bool = setting(False, "Let the repository's tokenizer code run.")
    data_parallel_size: int = setting(1, "Replicas of the model, each on its own devices.")
    devices: Sequence[int] | None = setting(None, "A device to use, by its index in JAX's list.")
    kvcache_memory_fraction: float | None = setting(
        None, "Size the KV pool as this share of the memory that the weights leave."
    )
    kv_cache_memory_bytes: int | None = setting(None, "Size the KV pool in bytes, on each device.")
    num_tokens_per_iter: int = setting(0, "Spread prompts over steps of this many tokens.")
    max_prefill_iters: int | None = setting(None, "Most steps to spread a backlog of prompts over.")
    allow_long_max_model_len: bool = setting(False, "Let max_model_len pass the model's context.")
    rope_scaling_factor: float = setting(0.0, "Replace the RoPE scaling with dynamic NTK.")
    use_logn_attn: bool = setting(False, "Scale queries past the trained length by LogN.")
    hf_overrides: Mapping[str, Any] | None = setting(None, "Changes to the model's config.json.")
    quant_policy: int = setting(
        0, "Bits for each value in the KV cache: 8, 4, or 0 for the dtype's."
    )
    generation_config: str = setting(
        "auto", "auto takes sampling defaults from generation_config.json; none does not."
    )
    parse_special_tokens: bool = setting(
        False, "Read a special token's spelling in a user or tool message as that token."
    )
    mix_prompt_into_seed: bool = setting(True, "Under one seed, each prompt gets its own noise.")
    # Hooks, traced into the compiled steps. They are for Python callers, and have no flags.
    logits_processor: Callable[..., Any] | None = None
    hidden_layers: Sequence[int] = ()

    # What a front door calls these fields, for messages.
    aliases: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        store_plain_numbers(self)
        check_int("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        check_int("max_num_seqs", self.max_num_seqs, 1)
        check_float("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, open_low=True)
        check_int("tensor_parallel_size", self.tensor_parallel_size, 1, 8)
        if check_int("kvcache_block_size", self.kvcache_block_size, 16) % 16:
            raise ValueError(
                f"kvcache_block_size={self.kvcache_block_size} is invalid: use a multiple of 16"
            )
        check_int("data_parallel_size", self.data_parallel_size, 1)
        check_int("num_tokens_per_iter", self.num_tokens_per_iter, 0)
        check_float("rope_scaling_factor", self.rope_scaling_factor, 0, 1e6)
        for name, low in (
            ("max_model_len", 2),
            ("num_kvcache_blocks", 1),
            ("max_prefill_iters", 1),
        ):
            if (value := getattr(self, name)) is not None:
                check_int(name, value, low, 2**31 - 2)
        if self.max_prefill_iters and not self.num_tokens_per_iter:
            raise ValueError("max_prefill_iters needs num_tokens_per_iter: set that too")
        if self.kvcache_memory_fraction is not None:
            check_float(
                "kvcache_memory_fraction", self.kvcache_memory_fraction, 0, 1, open_low=True
            )
        if self.kv_cache_memory_bytes is not None:
            check_int("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1)
        if len(sizes := self.pool_settings) > 1:
            raise ValueError(f"{' and '.join(sizes)} clash: give one")
        if self.decode_burst is not None:
            check_int("decode_burst", self.decode_burst, 1, 64)
        check_choice("dtype", self.dtype, ("auto", "float32", "bfloat16", "float16"))
        check_choice("kernel_backend", self.kernel_backend, ("auto", "hopper", "portable", "xla"))
        check_choice(
            "model_format", self.model_format, (None, "hf", "awq", "gptq", "compressed-tensors")
        )
        check_choice("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        # vLLM's word for none is "vllm".
        check_choice("generation_config", self.generation_config, ("auto", "none", "vllm"))
        for name in (
            "enforce_eager",
            "enable_prefix_caching",
            "async_scheduling",
            "trust_remote_code",
            "allow_long_max_model_len",
            "use_logn_attn",
            "parse_special_tokens",
            "mix_prompt_into_seed",
        ):
            check_flag(name, getattr(self, name))
        for name in ("revision", "download_dir"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise ValueError(f"{name}={value!r} is invalid: use a string")
        if not isinstance(self.hf_overrides, Mapping | None):
            raise ValueError(f"hf_overrides={brief(self.hf_overrides)} is invalid: use a dict")
        check_choice("quant_policy", check_int("quant_policy", self.quant_policy), (0, 4, 8))
        if self.devices is not None:
            self._check_devices(self.devices)
        self._check_hooks()

    def _check_hooks(self) -> None:
        if not (self.logits_processor is None or callable(self.logits_processor)):
            raise ValueError(
                f"logits_processor={brief(self.logits_processor)} is invalid: use one JAX function"
            )
        if not isinstance(self.hidden_layers, list | tuple | range):
            raise ValueError(f"hidden_layers={brief(self.hidden_layers)} is invalid: use a list")
        layers = dict.fromkeys(check_int("hidden_layers", layer) for layer in self.hidden_layers)
        object.__setattr__(self, "hidden_layers", tuple(layers))

    def _check_devices(self, devices: object) -> None:
        count = self.tensor_parallel_size * self.data_parallel_size
        if not isinstance(devices, list | tuple | range) or not (
            len(devices) == len({check_int("devices", index, 0) for index in devices}) == count
        ):
            remedy = f"list {count} different indexes, tensor_parallel_size x data_parallel_size"
            raise ValueError(f"devices={brief(devices)} is invalid: {self.with_aliases(remedy)}")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        check_names(keywords, [field.name for field in fields(cls)], "engine setting")
        return cls(**keywords)

    @property
    def pool_settings(self) -> list[str]:
        """Those that have been given to size the KV pool."""
        names = "kvcache_memory_fraction", "kv_cache_memory_bytes", "num_kvcache_blocks"
        return [name for name in names if getattr(self, name)]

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
