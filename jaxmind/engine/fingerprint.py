"""What decides a running engine's results: its weights, tokenizer and settings, by content."""

import json
import logging
import uuid
from typing import Any

import xxhash

from jaxmind.config import EngineConfig
from jaxmind.engine.client import EngineClient
from jaxmind.engine.input_processor import InputProcessor
from jaxmind.runtime.weights_digest import describe_weights
from jaxmind.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# These change at most the rounding, or show in the model's own fingerprint. A setting that is
# added later counts as changing results until it is listed here.
FREE_SETTINGS = frozenset(
    {"gpu_memory_utilization", "num_kvcache_blocks", "kvcache_memory_fraction"}
    | {"kvcache_block_size", "enable_prefix_caching", "max_num_batched_tokens", "max_num_seqs"}
    | {"num_tokens_per_iter", "max_prefill_iters", "decode_burst", "async_scheduling"}
    | {"tensor_parallel_size", "data_parallel_size", "devices", "kernel_backend", "enforce_eager"}
    | {"revision", "download_dir", "load_format", "kv_cache_memory_bytes", "hidden_layers"}
)


def engine_fingerprint(inputs: InputProcessor, client: EngineClient, config: EngineConfig) -> str:
    settings = {name: value for name, value in vars(config).items() if name not in FREE_SETTINGS}
    if config.logits_processor is not None:
        logger.warning("A logits_processor cannot be compared, so no earlier results are reused")
        settings["logits_processor"] = uuid.uuid4().hex
    with client.paused():  # Or an update could free the arrays while they are read.
        weights = describe_weights(client.cores[0].runner.model)
    tokenizer = inputs.tokenizer and _describe_tokenizer(inputs.tokenizer)
    return digest([repr(inputs.spec), weights, tokenizer, sorted(inputs.eos_ids), settings])


def digest(content: Any) -> str:
    """Equal in every process, for plain values and containers of them."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, default=repr).encode())


def _describe_tokenizer(tokenizer: Tokenizer) -> list[Any]:
    hf = tokenizer.hf
    if tokenizer.backend is not None:
        rules = tokenizer.backend.to_str()
    else:  # Its rules are code, so a sample of their work stands in for them.
        rules = [type(hf).__name__, hf.get_vocab(), tokenizer.encode(["It's  12.\n"])]
    return [rules, hf.special_tokens_map, hf.chat_template]
