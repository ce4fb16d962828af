"""Measures what a trainer meets: weight updates, sleep, and how far the sampler's log-probabilities
lie from `token_logprobs`' in bfloat16.

Usage: python scripts/bench_live.py update SHAPE   (0.6b, 8b, 9b or 30b-a3b, on random weights)
       python scripts/bench_live.py flight SHAPE   (a rollout with updates under way)
       python scripts/bench_live.py gap SHAPE      (or a hub id, for its own weights)
       python scripts/bench_live.py experts SHAPE  (what reporting the routed experts costs)
"""

import json
import sys
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmind import LLM, SamplingParams, token_logprobs
from jaxmind._package import CONFIGS
from jaxmind.checkpoint.rules import weight_rules
from jaxmind.checkpoint.safetensors_reader import SafetensorsReader
from jaxmind.checkpoint.source import Source
from jaxmind.models.families import read_spec
from jaxmind.models.hf_config import as_dict

# The standard deviation of the random weights' logits. Rounding errors grow with it.
LOGIT_SPREAD = 2.5
SEQS, PROMPT, OUTPUT = 16, 64, 192
TOKENS_PER_UPDATE = 28_000


def load(model: str) -> tuple[dict[str, Any], dict[str, jax.Array]]:
    if "/" in model:
        reader = SafetensorsReader(source := Source.find(model, None, None))
        params = {name: jnp.asarray(reader.read(name), jnp.bfloat16) for name in reader.shapes}
        return source.read_json("config.json"), params

    @cache
    def initializer(shape: tuple[int, ...]) -> Callable[[int], jax.Array]:
        mean = float(len(shape) == 1)
        return jax.jit(
            lambda i: mean + 0.02 * jax.random.normal(jax.random.key(i), shape, "bfloat16")
        )

    config = as_dict(json.loads((CONFIGS / "models" / model / "config.json").read_text()))
    rules = weight_rules(read_spec(config), stacked=True).values()
    shapes = [item for rule in rules for item in rule.sources.items()]
    params = {name: initializer(shape)(i) for i, (name, shape) in enumerate(shapes)}
    params["model.norm.weight"] *= LOGIT_SPREAD / (0.02 * config["hidden_size"] ** 0.5)
    return config, params


def seconds(function: Callable[..., Any], *arguments: Any) -> str:
    start = time.perf_counter()
    function(*arguments)
    return f"{time.perf_counter() - start:.3f} s"


def memory(kind: str) -> float:
    return (jax.devices()[0].memory_stats() or {}).get(kind, float("nan")) / 2**20


def update(model: str) -> None:
    config, params = jax.block_until_ready(load(model))
    # Without warm-up the pool is the last thing allocated, so any new peak is the update's.
    llm = LLM.from_params(config, params, enforce_eager=True, kv_cache_memory_bytes=16 << 30)
    before = memory("bytes_in_use")
    print("update_weights:", *(seconds(llm.update_weights, params) for _ in range(3)))
    layer = sum(x.nbytes for name, x in params.items() if ".layers.0." in name) / 2**20
    print(
        f"Peak extra memory: {memory('peak_bytes_in_use') - before:.0f} MiB; a layer, {layer:.0f}"
    )
    print(f"sleep: {seconds(llm.sleep)}, frees {before - memory('bytes_in_use'):.0f} MiB")
    print("wake:", seconds(llm.wake))
    print(f"level 2: {seconds(llm.sleep, 2)}, frees {before - memory('bytes_in_use'):.0f} MiB")
    print("update_weights and wake:", seconds(llm.update_weights, params), seconds(llm.wake))


def flight(model: str) -> None:
    config, params = jax.block_until_ready(load(model))
    llm = LLM.from_params(config, params, kv_cache_memory_bytes=32 << 30)
    prompts = np.random.default_rng(0).integers(100, 10000, (16, 512)).tolist()

    def rollout(kv: Any) -> None:
        llm.reset_prefix_cache()
        for prompt in prompts:
            llm.add_request(prompt, SamplingParams(1, 1024, True, n=8))
        tokens = 0
        while not llm.is_finished():
            before, tokens = tokens, tokens + max(0, -llm.step()[1])
            if kv and tokens // TOKENS_PER_UPDATE > before // TOKENS_PER_UPDATE:
                llm.update_weights(params, kv=kv)

    rollout(None)
    for kv in (None, "keep", "recompute"):
        version = llm.weight_version
        print(f"kv={kv}: {seconds(rollout, kv)}, {llm.weight_version - version} updates")


def gap(model: str) -> None:
    config, params = load(model)
    prompts = np.random.default_rng(0).integers(100, 10000, (SEQS, PROMPT))
    settings: Any = {"max_num_seqs": SEQS, "num_kvcache_blocks": SEQS, "dtype": "bfloat16"}
    with LLM.from_params(config, params, enforce_eager=True, **settings) as llm:
        outputs = llm.generate(prompts, SamplingParams(1, OUTPUT, True, seed=0, logprobs=0))
    tokens = np.array([output.prompt_token_ids + output.token_ids for output in outputs])
    sampler = np.array([output.logprobs for output in outputs])
    bfloat16, float32 = (
        np.asarray(token_logprobs(config, params, tokens, dtype=dtype))[:, -OUTPUT:]
        for dtype in ("bfloat16", "float32")
    )
    for name, gaps in (
        ("Sampler and scorer", sampler - bfloat16),
        ("Sampler and float32", sampler - float32),
        ("Scorer and float32", bfloat16 - float32),
    ):
        mean = np.abs(gaps).mean()
        p99, worst = np.quantile(np.abs(gaps), [0.99, 1])
        print(f"{name}: mean {mean:.4f}, 99th percentile {p99:.3f}, largest {worst:.3f}")


def experts(model: str) -> None:
    rollout = SamplingParams(1, 1024, True, n=8, seed=0, logprobs=0)
    prompts = np.random.default_rng(0).integers(100, 10000, (32, 512))
    for reports in (False, True):
        settings = {"load_format": "dummy", "enable_return_routed_experts": reports}
        with LLM(CONFIGS / "models" / model, **settings) as llm:
            print(f"Reporting {reports}:", seconds(llm.generate, prompts, rollout))


if __name__ == "__main__":
    {"update": update, "flight": flight, "gap": gap, "experts": experts}[sys.argv[1]](sys.argv[2])
