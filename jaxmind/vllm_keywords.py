"""vLLM's and nano-vllm's names that are not ours.

Each is translated, accepted at a value that describes what the engine does anyway, or refused with
what to use in its place.
"""

import inspect
from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any, NamedTuple

from jaxmind.validation import brief, check_names


class Lacking(NamedTuple):
    remedy: str
    harmless: tuple[Any, ...] = (None,)  # The values that ask for nothing that we lack.


_EITHER = (None, True, False)
_OFF = (None, False)
_FLAG = Lacking("use True or False", _EITHER)
_TEXT_ONLY = Lacking("only text models load, so leave it out", (None, {}))
_NO_MEDIA = tuple(
    dict.fromkeys(kinds, 0)
    for n in range(4)
    for kinds in combinations(("image", "video", "audio"), n)
)
_GENERATES = Lacking("models only generate and score text", (None, "auto", "generate", "none"))
_PROCESSORS = Lacking("give LLM one JAX function as logits_processor", (None, []))
_BEAMS = "there is no beam search: sample with n and logprobs=0, and rank by cumulative_logprob"
_GRAMMARS = Lacking("llguidance matches every grammar, so leave it out", (None, "auto", "guidance"))

ENGINE = {
    "chat_template": Lacking("pass it to chat"),
    "compilation_config": Lacking("XLA compiles every step, and enforce_eager skips the warm-up"),
    "convert": _GENERATES,
    "cpu_offload_gb": Lacking("use quantization='fp8' or tensor_parallel_size", (None, 0)),
    "disable_custom_all_reduce": _FLAG,  # XLA's is the only one.
    "distributed_executor_backend": Lacking(
        "one process drives all the devices of one host, so leave it out", (None, "mp", "uni")
    ),
    "enable_chunked_prefill": Lacking(
        "prompts are chunked only past max_num_batched_tokens, so raise that", (None, True)
    ),
    "enable_sleep_mode": _FLAG,  # Every engine can sleep.
    "eos": Lacking("use stop_token_ids in SamplingParams", (None, -1)),
    "fully_sharded_loras": Lacking("factors are sharded as their weights are", _OFF),
    "guided_decoding_backend": _GRAMMARS,
    "hf_config": Lacking("use hf_overrides, or LLM.from_params"),
    "hf_token": Lacking("set HF_TOKEN, or run `hf auth login`", (None, True)),
    "kv_cache_dtype": Lacking("use quant_policy=8 for a KV cache of 8 bits", (None, "auto")),
    "language_model_only": _TEXT_ONLY._replace(harmless=(None, True)),
    "limit_mm_per_prompt": _TEXT_ONLY._replace(harmless=(None, *_NO_MEDIA)),
    "logits_processors": _PROCESSORS,
    "logprobs_mode": Lacking(
        "set logprobs_mode='raw' or 'sampled' in SamplingParams", (None, "raw_logprobs")
    ),
    "lora_dtype": Lacking("adapters take the model's dtype, so leave it out", (None, "auto")),
    "max_logprobs": Lacking("a request may always ask for up to 1024", (None, *range(1025))),
    "max_seq_len_to_capture": Lacking("CUDA graphs serve every length, so leave it out"),
    "mm_processor_kwargs": _TEXT_ONLY,
    "pipeline_parallel_size": Lacking("use tensor_parallel_size", (None, 1)),
    "rope_scaling": Lacking("use hf_overrides={'rope_scaling': ...}", (None, {})),
    "runner": _GENERATES,
    "structured_outputs_config": _GRAMMARS,
    "swap_space": Lacking("a preempted sequence is recomputed, so leave it out", (None, 0)),
    "task": _GENERATES,
    "tokenizer_mode": Lacking("transformers loads it, so leave it out", (None, "auto", "hf")),
}
_NO_DRAFT_MODEL = Lacking("no draft model is loaded, so leave it out")
_NO_FREQUENCIES = Lacking("the longest match is drafted: bound it with prompt_lookup_min and _max")
_EXACT = "a draft is kept only if it equals the ordinary sample, so leave it out"
SPECULATION = {
    **dict.fromkeys(
        ("attention_backend", "code_revision", "draft_load_config", "max_model_len"),
        _NO_DRAFT_MODEL,
    ),
    **dict.fromkeys(("moe_backend", "quantization", "revision"), _NO_DRAFT_MODEL),
    "disable_padded_drafter_batch": Lacking("batches are always padded, so leave it out", _OFF),
    "draft_sample_method": Lacking(_EXACT),
    "draft_tensor_parallel_size": Lacking("drafters use the model's devices, so leave it out"),
    "enforce_eager": Lacking("set it for the whole engine", _OFF),
    "model": Lacking("no draft model is loaded: use method='suffix', 'ngram' or 'mtp'"),
    "num_speculative_tokens_per_batch_size": Lacking("use disable_by_batch_size"),
    "parallel_drafting": _NO_DRAFT_MODEL._replace(harmless=_OFF),
    "rejection_sample_method": Lacking(_EXACT, (None, "standard")),
    "speculative_token_tree": Lacking("drafts form one chain, so leave it out"),
    "suffix_decoding_max_cached_requests": Lacking(
        "suffix reads the samples of the same prompt, and ngram only the sequence itself"
    ),
    "suffix_decoding_max_spec_factor": _NO_FREQUENCIES,
    "suffix_decoding_max_tree_depth": Lacking("use prompt_lookup_max for the longest match"),
    "suffix_decoding_min_token_prob": _NO_FREQUENCIES,
    "synthetic_acceptance_length": Lacking(_EXACT),
    "synthetic_acceptance_rates": Lacking(_EXACT),
    "use_local_argmax_reduction": _FLAG,  # Plain rows never gather their logits.
}
CALL = {
    "chat_template_content_format": Lacking("it is detected, so leave it out", (None, "auto")),
    "mm_processor_kwargs": _TEXT_ONLY,
    "priority": Lacking("make one call for each priority"),
    "prompt_token_ids": Lacking("pass the lists of ids as the prompts"),
}
PROMPT = {
    "cache_salt": Lacking("use enable_prefix_caching=False to keep prompts apart"),
    "mm_processor_kwargs": _TEXT_ONLY,
    "multi_modal_data": _TEXT_ONLY,
    "prompt_embeds": Lacking("give input_embeddings to a request of jaxmind.Engine"),
}
TOKENIZATION = {
    "truncation_side": Lacking("the end is kept, so cut the ids yourself", (None, "left")),
}
# For these, only the remedy.
SAMPLING = {
    "best_of": "use n with logprobs=0, and rank by cumulative_logprob",
    "extra_args": "use processor_args for a logits_processor's arguments",
    "flat_logprobs": "output.logprobs is always a flat list, so leave it out",
    "guided_decoding": "use structured_outputs=StructuredOutputsParams(...)",
    "logits_processors": _PROCESSORS.remedy,
    "logprob_token_ids": "use LLM.score, or allowed_token_ids with logprobs_mode='sampled'",
    "output_kind": "LLM.generate gives whole outputs, and LLM.stream gives deltas",
    "repetition_detection": "use max_tokens or repetition_penalty",
    "use_beam_search": _BEAMS,
}
METHODS = {
    **dict.fromkeys(("classify", "embed", "reward"), "use hidden_layers for a model's states"),
    **dict.fromkeys(("apply_model", "collective_rpc"), "use update_weights to change the weights"),
    **dict.fromkeys(
        ("init_weight_transfer_engine", "start_weight_update", "finish_weight_update"),
        "pass arrays to update_weights, between sleep(level=0) and wake() if in parts",
    ),
    **dict.fromkeys(("enqueue", "llm_engine"), "use add_request and step, or submit"),
    **dict.fromkeys(("start_profile", "stop_profile"), "use jax.profiler.trace"),
    "beam_search": _BEAMS,
    "get_metrics": "use metrics()",
    "model_config": "use config and max_model_len",
}

_RENAMED = {"block_size": "kvcache_block_size", "num_gpu_blocks_override": "num_kvcache_blocks"}
_RESPELLED: dict[str, dict[object, object]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "max_model_len": {-1: None, "auto": None},
    "num_kvcache_blocks": {-1: None},
}
# In vLLM, `quantization` also names the format that a checkpoint is in.
_FORMATS = {
    **dict.fromkeys(("awq", "awq_marlin"), "awq"),
    **dict.fromkeys(("gptq", "gptq_marlin"), "gptq"),
    "compressed-tensors": "compressed-tensors",
}
_DRAFT_METHODS = {
    **dict.fromkeys(("ngram", "[ngram]", "ngram_gpu"), "ngram"),
    **dict.fromkeys(("mtp", "qwen3_5_mtp", "qwen3_next_mtp"), "mtp"),
    "suffix": "suffix",
}


def engine_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`keywords`, with the peers' names and values turned into EngineConfig's."""
    settings = without_lacking(keywords, ENGINE)
    for theirs, ours in _RENAMED.items():
        if (value := settings.pop(theirs, None)) is not None:
            _set_once(settings, ours, value, theirs)
    if isinstance(method := settings.get("quantization"), str) and method in _FORMATS:
        _set_once(settings, "model_format", _FORMATS[settings.pop("quantization")], "quantization")
    if type(dtype := settings.get("dtype")).__module__ == "torch":
        settings["dtype"] = str(dtype).removeprefix("torch.")
    for name, spellings in _RESPELLED.items():
        if isinstance(value := settings.get(name), str | int):
            settings[name] = spellings.get(value, value)
    return settings


def speculative_settings(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of a `speculative_config`, with vLLM's turned into SpeculativeConfig's."""
    keys = {name: value for name, value in keys.items() if value is not None}
    if isinstance(method := keys.get("method"), str):
        keys["method"] = _DRAFT_METHODS.get(method, method)
    if isinstance(model := keys.get("model"), str) and model in _DRAFT_METHODS:
        _set_once(keys, "method", _DRAFT_METHODS[keys.pop("model")], "model")
    return without_lacking(keys, SPECULATION)


def refuse_keywords(extra: Mapping[str, Any], call: Callable[..., object]) -> None:
    """Raises unless each of a call's extra keywords is vLLM's, and asks for nothing."""
    if unknown := without_lacking(extra, CALL):
        parameters = inspect.signature(call).parameters.values()
        check_names(unknown, [p.name for p in parameters if p.kind != p.VAR_KEYWORD], "keyword")


def without_lacking(keywords: Mapping[str, Any], lacking: Mapping[str, Lacking]) -> dict[str, Any]:
    """Raises if one of `lacking` asks for something."""
    for name, value in keywords.items():
        if name in lacking and (hasattr(value, "shape") or value not in lacking[name].harmless):
            raise ValueError(f"{name}={brief(value)} is not supported: {lacking[name].remedy}")
    return {name: value for name, value in keywords.items() if name not in lacking}


def _set_once(settings: dict[str, Any], name: str, value: object, given_as: str) -> None:
    if settings.setdefault(name, value) != value:
        raise ValueError(f"{given_as} and {name} differ: give one")
