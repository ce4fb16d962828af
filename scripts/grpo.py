"""GRPO in one process: the engine samples, optax trains, and the weights go back from device to
device. The model learns to write in words of up to three letters.

Usage: pip install optax && python scripts/grpo.py [STEPS]
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from transformers import AutoConfig

from jaxmind import LLM, Completion, SamplingParams, token_logprobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["My favourite food is", "Yesterday we went to", "The weather today", "She told me that"]
GROUP, TOKENS = 8, 6  # Samples for each prompt, and tokens in each sample.

Params = dict[str, jax.Array]


def train(
    llm: LLM,
    config: Any,
    frozen: Params,
    trained: Params,
    prompts: list[list[int]],
    reward: Callable[[Completion], float],
    learning_rate: float,
) -> Iterator[float]:
    """Train without end, and yield each step's mean reward."""
    optimizer = optax.adam(learning_rate)
    state, width = optimizer.init(trained), max(map(len, prompts)) + TOKENS

    def loss(trained: Params, frozen: Params, tokens: jax.Array, advantages: jax.Array) -> Any:
        # Each batch is used once, so the ratio to the sampling policy is 1 and needs no clipping.
        logprobs = token_logprobs(config, frozen | trained, tokens, attention_mask=tokens >= 0)
        return -(advantages[:, None] * logprobs[:, -TOKENS:]).mean()

    @jax.jit
    def step(trained: Params, state: Any, *batch: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(trained, *batch), state)
        return optax.apply_updates(trained, updates), state

    while True:
        sampling = SamplingParams(1, TOKENS, ignore_eos=True, n=GROUP, seed=llm.weight_version)
        outputs = llm.generate(prompts, sampling, use_tqdm=False)
        rows = [out.prompt_token_ids + one.token_ids for out in outputs for one in out.samples]
        tokens = np.array([[-1] * (width - len(row)) + row for row in rows])
        rewards = np.array([[reward(one) for one in out.samples] for out in outputs])
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1)[:, None] + 1e-6)

        llm.sleep()
        trained, state = step(trained, state, frozen, tokens, advantages.ravel())
        llm.update_weights(trained)
        llm.wake()
        yield rewards.mean()


def share_of_short_words(completion: Completion) -> float:
    words = completion.text.split()
    return sum(word.isalpha() and len(word) <= 3 for word in words) / TOKENS


def main(steps: int = 8) -> None:
    config = AutoConfig.from_pretrained(MODEL)
    stored = load_file(Path(hf_hub_download(MODEL, "model.safetensors")))
    frozen = {name: array.astype(jnp.float32) for name, array in stored.items()}
    # Training only the last layers spares a CPU most of the backward pass.
    last = tuple(f"model.layers.{config.num_hidden_layers - i}." for i in (1, 2, 3, 4))
    trained = {name: frozen.pop(name) for name in list(frozen) if name.startswith(last)}
    settings: Any = {"max_num_seqs": 32, "max_model_len": 32, "kvcache_block_size": 16}
    with LLM.from_params(config, frozen | trained, MODEL, **settings) as llm:
        run = train(llm, config, frozen, trained, llm.encode(PROMPTS), share_of_short_words, 1e-3)
        for step in range(steps):
            print(f"Step {step}: mean reward {next(run):.2f}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
