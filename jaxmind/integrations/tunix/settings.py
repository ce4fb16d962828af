"""Translates Tunix's RolloutConfig. Each field is used here, or must keep its default."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import jax.numpy as jnp
from tunix.rl.rollout.base_rollout import RolloutConfig

from jaxmind import vllm_keywords
from jaxmind.config import EngineConfig
from jaxmind.sampling_params import SamplingParams
from jaxmind.settings import names_where

_PER_CALL = (
    *("max_tokens_to_generate", "temperature", "top_p", "top_k", "seed", "eos_tokens"),
    *("max_prompt_length", "kv_cache_size", "return_logprobs", "num_logprobs"),
    "return_routed_experts",
)
# Tunix makes the engine from the config for training.
_AT_START = ("data_type", "tensor_parallel_size", "data_parallel_size", "partial_rollout")
_LEARNERS_OWN = ("max_response_length", "episode_timeout", "overlong_filter")
_POOL_SIZES = ("gpu_memory_utilization", *names_where(EngineConfig, lambda each: each.sizes_pool))
_KV_SHARE = 0.5  # Of the free memory. The trainer runs its reference model beside the pool.


def engine_settings(config: RolloutConfig, own: Mapping[str, Any]) -> dict[str, Any]:
    """`own` has the keywords of `LLM` that the user has given."""
    check_fields(config, config)
    longest = config.max_prompt_length + config.max_tokens_to_generate
    defaults: dict[str, Any] = {"max_model_len": max(config.kv_cache_size, longest)}
    if not any(map(vllm_keywords.engine_settings(own).get, _POOL_SIZES)):
        defaults["kvcache_memory_fraction"] = _KV_SHARE

    chosen: dict[str, Any] = {}
    if config.data_type is not None:
        chosen["dtype"] = jnp.dtype(config.data_type).name
    for name in ("tensor_parallel_size", "data_parallel_size"):
        if (size := getattr(config, name)) != -1:
            chosen[name] = size
    for name, value in chosen.items():
        if own.get(name, value) != value:
            raise ValueError(f"{name}={own[name]!r} clashes with RolloutConfig's {value!r}")
    return defaults | chosen | dict(own)


def sampling_params(config: RolloutConfig, eos_id: int) -> SamplingParams:
    """All but the seed."""
    alternatives = config.num_logprobs if config.num_logprobs > 1 else 0
    return SamplingParams(
        temperature=config.temperature,
        max_tokens=config.max_tokens_to_generate,
        top_k=config.top_k or 0,
        top_p=config.top_p or 1.0,
        stop_token_ids=list(config.eos_tokens or [eos_id]),
        logprobs=alternatives if config.return_logprobs or alternatives else None,
        # A greedy token is certain, so Tunix reports the model's own logprob for it.
        logprobs_mode="sampled" if config.temperature else "raw",
    )


def check_fields(config: RolloutConfig, at_start: RolloutConfig) -> None:
    blank = RolloutConfig()
    for name in (field.name for field in fields(config) if field.name not in _PER_CALL):
        if (value := getattr(config, name)) == getattr(blank, name):
            continue
        if name not in _AT_START:
            raise ValueError(f"RolloutConfig's {name} is not supported: {_remedy(name)}")
        if value != getattr(at_start, name):
            raise ValueError(f"RolloutConfig's {name} must be that of the config for training")


def _remedy(name: str) -> str:
    if name in _LEARNERS_OWN:
        return "set it in the learner's config"
    if name.startswith(("rollout_vllm_", "rollout_vanilla_")):
        return "leave it out, and give jaxmind's settings in functools.partial(JaxmindRollout, ...)"
    return "leave it at its default"
