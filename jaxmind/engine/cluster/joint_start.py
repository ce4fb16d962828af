"""What the processes of one engine settle between them while it starts."""

import secrets
from dataclasses import replace
from typing import Any

import jax
import xxhash

from jaxmind.config import EngineConfig
from jaxmind.engine.cluster.group import ProcessGroup
from jaxmind.models.spec import ModelSpec
from jaxmind.runtime.memory import PoolSizes
from jaxmind.runtime.program_store import source_digest
from jaxmind.settings import values_where


def agree_on_settings(
    group: ProcessGroup, origin: str, spec: ModelSpec, config: EngineConfig
) -> EngineConfig:
    """Returns the config, with one seed for all if it has none."""
    facts: dict[str, Any] = {
        "the version of JAX": jax.__version__,
        "the version of jaxmind": source_digest(),
        "the model": origin,
        **{name: repr(value) for name, value in values_where(config, bool).items()},
        "logits_processor": getattr(config.logits_processor, "__qualname__", None),
        "download_dir": None,  # Each host may have its own.
        "the model's config.json": xxhash.xxh3_128_digest(repr(spec).encode()),
    }
    seed = group.agree("LLM()", facts, offer=secrets.randbits(63))
    return replace(config, seed=seed) if config.seed is None else config


def least_pools(group: ProcessGroup, own: list[PoolSizes]) -> list[PoolSizes]:
    """The same sizes for every replica, so that all programs and the length limit agree."""
    every = [sizes for shared in group.exchange("LLM()", own) for sizes in shared]
    return [PoolSizes(*map(min, zip(*every, strict=True)))] * len(own)
