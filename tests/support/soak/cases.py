"""The models and engines that are soaked. Between them, they have each pair of features."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jaxmind import LLM
from tests.support import quantized, tokenizers
from tests.support.adapters import WITH_LORA, random_adapter
from tests.support.checkpoints import (
    DEEPSEEK_V3,
    GEMMA3,
    GEMMA4_ALL,
    GPT_OSS,
    QWEN3_5,
    QWEN3_MOE,
    SMALL,
)
from tests.support.harmony import harmony_tokenizer
from tests.support.mtp import MTP, add_head
from tests.support.soak.requests import favour_the_first_token
from tests.support.speculation import ALWAYS


@dataclass(frozen=True)
class Case:
    family: tuple[str, dict]
    pages: int = 6
    weights: str | None = None
    adapters: int = 0  # Three are one more than there are places.
    speculation: dict = field(default_factory=ALWAYS.copy)
    tp: int = 1
    processes: int = 1
    requests: int = 90  # Without speculation.

    @property
    def features(self):
        some = {
            "adapters": self.adapters,
            "fp8": self.weights == "fp8",
            "int4": self.weights == "int4",
            "recurrent layers": self.family[0] == QWEN3_5[0],
            "sessions": self.processes == 1,
            "tp": self.tp > 1,
            "several hosts": self.processes > 1,
        }
        always = {"speculation", "shared prefixes", "grammars", "tools", "live weights"}
        return always | {name for name, is_on in some.items() if is_on}


def wider(family, **changes):
    return family[0], family[1] | changes


# In whole groups of 32 inputs. gpt-oss also needs a window that holds enough pages to preempt.
WIDER_GPT_OSS = wider(GPT_OSS, hidden_size=64, intermediate_size=32, sliding_window=30)
WIDER_QWEN3_5 = wider(QWEN3_5, hidden_size=64, intermediate_size=64, linear_value_head_dim=16)
WIDER_LLAMA = "llama", {"hidden_size": 96, "intermediate_size": 64}
CASES = {
    "full attention": Case(("llama", {})),
    # Sliding windows are seldom preempted, so they get more requests.
    "sliding windows, tp 2": Case(GEMMA3, pages=5, tp=2, requests=180),
    "whole experts in FP8, adapters, tp 2": Case(QWEN3_MOE, weights="fp8", adapters=3, tp=2),
    "recurrent, tp 2": Case(QWEN3_5, tp=2),
    "recurrent in int4, adapters, tp 2": Case(WIDER_QWEN3_5, weights="int4", adapters=3, tp=2),
    "recurrent, adapters, MTP": Case(QWEN3_5, adapters=3, speculation=MTP),
    "sinks, MXFP4, harmony": Case(WIDER_GPT_OSS, pages=5, weights="mxfp4"),
    "latent attention, adapters": Case(DEEPSEEK_V3, adapters=3),
    "KV of two shapes, shared between layers": Case(GEMMA4_ALL, pages=4, requests=180),
    "recurrent in FP8, adapters, two processes": Case(
        QWEN3_5, weights="fp8", adapters=3, tp=2, processes=2
    ),
    "int4, two processes": Case(WIDER_LLAMA, weights="int4", tp=2, processes=2),
}
REFUSED = [{"fp8", "int4"}, {"sessions", "several hosts"}]


@dataclass(frozen=True)
class Model:
    """A case's checkpoint, in a folder that other processes can read too."""

    case: Case
    scratch: Path

    @classmethod
    def save(cls, case, make, scratch):
        """`make` gives a random checkpoint, as the fixture `tiny` does."""
        family, config = case.family
        checkpoint = make(family, **config)
        if case.speculation == MTP:
            checkpoint = add_head(checkpoint, scratch / "with_head")
        if case.weights == "int4":
            checkpoint = quantized.pack_checkpoint(
                checkpoint, scratch / "packed", quantized.awq, 32, wanted=_is_large
            )
        folder = checkpoint.copy(scratch / "model", eos_token_id=100)
        tokenizer = harmony_tokenizer() if family == "gpt_oss" else tokenizers.byte_level()
        tokenizer.chat_template += "{# [ARGS] #}"  # Mistral's later format, whose calls are short.
        tokenizer.save_pretrained(folder)
        np.savez(scratch / "trainer.npz", **checkpoint.params())
        return cls(case, scratch)

    @property
    def folder(self):
        return self.scratch / "model"

    @property
    def weights(self):
        with np.load(self.scratch / "trainer.npz") as saved:
            return dict(saved)

    def start(self, **changes):
        case = self.case
        settings = (WITH_LORA if case.adapters else SMALL) | {
            "logits_processor": favour_the_first_token,
            "hidden_layers": [1],
            "quantization": None if case.weights == "int4" else case.weights,
            "enable_return_routed_experts": "num_experts" in case.family[1],
        }
        llm = LLM(self.folder, **settings | changes)
        for seed in range(case.adapters):
            llm.update_adapter(str(seed), random_adapter(llm, seed), {"lora_alpha": 4})
        return llm


def _is_large(layer):
    return layer.endswith(("_proj", "in_proj_qkv", "in_proj_z"))
