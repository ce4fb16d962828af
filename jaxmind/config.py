"""The engine's settings. Every front door translates its own into one EngineConfig."""

import os
from dataclasses import dataclass, field, fields
from typing import Any, Self

from jaxmind.validation import (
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
    max_model_len: int = setting(4096, "Limit on prompt plus output, in tokens.")
    gpu_memory_utilization: float = setting(0.9, "Share of each GPU's memory to use in all.")
    tensor_parallel_size: int = setting(1, "Devices to shard the model over, 1 to 8.")
    enforce_eager: bool = setting(False, "Skip warm-up and CUDA graphs.")
    kvcache_block_size: int = setting(256, "Tokens in a KV page, a multiple of 16.")
    num_kvcache_blocks: int | None = setting(None, "Usable KV pages; by default, as many as fit.")
    enable_prefix_caching: bool = setting(True, "Reuse the KV pages of earlier requests.")
    dtype: str = setting("auto", "auto, float32, bfloat16 or float16.")
    kernel_backend: str = setting("auto", "auto, hopper or xla.")
    load_format: str = setting("auto", "auto, safetensors, or dummy for random weights.")
    async_scheduling: bool = setting(True, "Prepare the next step while this one runs.")
    decode_burst: int | None = setting(None, "Tokens decoded per dispatch; by default, by device.")
    revision: str | None = setting(None, "Branch, tag or commit of a hub model.")
    download_dir: str | None = setting(None, "Folder that caches hub downloads.")
    trust_remote_code: bool = setting(False, "Let the repository's tokenizer code run.")
    data_parallel_size: int = setting(1, "Replicas of the model; only 1 is supported.")
    quant_policy: int = setting(0, "KV quantization; only 0, none, is supported.")

    def __post_init__(self) -> None:
        store_plain_numbers(self)
        check_int("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        check_int("max_num_seqs", self.max_num_seqs, 1)
        check_int("max_model_len", self.max_model_len, 2)
        check_float("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, open_low=True)
        check_int("tensor_parallel_size", self.tensor_parallel_size, 1, 8)
        if check_int("kvcache_block_size", self.kvcache_block_size, 16) % 16:
            raise ValueError(
                f"kvcache_block_size={self.kvcache_block_size} is invalid: use a multiple of 16"
            )
        if self.num_kvcache_blocks is not None:
            check_int("num_kvcache_blocks", self.num_kvcache_blocks, 1)
        if self.decode_burst is not None:
            check_int("decode_burst", self.decode_burst, 1, 64)
        check_choice("dtype", self.dtype, ("auto", "float32", "bfloat16", "float16"))
        check_choice("kernel_backend", self.kernel_backend, ("auto", "hopper", "xla"))
        check_choice("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        for name in (
            "enforce_eager",
            "enable_prefix_caching",
            "async_scheduling",
            "trust_remote_code",
        ):
            check_flag(name, getattr(self, name))
        for name in ("revision", "download_dir"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise ValueError(f"{name}={value!r} is invalid: use a string")
        for name, only in (("data_parallel_size", 1), ("quant_policy", 0)):
            if (value := getattr(self, name)) != only:
                raise ValueError(f"{name}={value!r} is not supported: leave it at {only}")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        check_names(keywords, [field.name for field in fields(cls)], "engine setting")
        return cls(**keywords)

    @property
    def slots(self) -> int:
        """Sequences that can run at once: each needs a token of every step's budget."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)
