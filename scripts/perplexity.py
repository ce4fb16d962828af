"""What each kind of quantization costs a model, as perplexity on a text, in float32 on a CPU.

Usage: python scripts/perplexity.py [MODEL [TEXT_FILE]]
"""

import math
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import jax

from jaxmind import TurbomindEngineConfig, pipeline
from jaxmind.config import EngineConfig
from jaxmind.jobs.convert import convert
from pallas_kernels.fp8_matmul import xla

WINDOW = 512


def perplexity(
    model: str, text: str, quant_policy: int = 0, quantization: str | None = None
) -> float:
    """Perplexity over consecutive windows, each scored without the ones before it."""
    config = TurbomindEngineConfig(
        "float32", quant_policy=quant_policy, session_len=WINDOW, max_prefill_token_num=WINDOW
    )
    with pipeline(model, config, quantization=quantization) as pipe:
        ids = pipe.tokenizer.encode(" ".join(text.split()))
        windows = [ids[start : start + WINDOW] for start in range(0, len(ids) - 1, WINDOW)]
        losses = pipe.get_ppl(windows)
    counts = [len(window) - 1 for window in windows]
    return math.exp(sum(loss * n for loss, n in zip(losses, counts, strict=True)) / sum(counts))


def perplexity_as_on_hopper(model: str, text: str) -> float:
    """With FP8 weights, and with activations rounded by the XLA twin of Hopper's matmul."""
    # Neither a stored program nor an earlier trace would see the patch.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.clear_caches()
    with patch.object(xla, "dequantized_matmul", xla.rounded_matmul):
        return perplexity(model, text, quantization="fp8")


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    path = Path(sys.argv[2]) if len(sys.argv) > 2 else Path(__file__).parents[1] / "LICENSE"
    content = path.read_text(encoding="utf-8")
    for label, policy in (("unquantized", 0), ("int8 KV", 8), ("int4 KV", 4)):
        print(f"{label}: {perplexity(name, content, policy):.4f}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        convert(name, folder, EngineConfig(), quantize="int4", group_size=64)
        print(f"int4 weights, group 64: {perplexity(folder, content):.4f}", flush=True)
    print(f"FP8 weights: {perplexity(name, content, quantization='fp8'):.4f}", flush=True)
    # Last, since it leaves patched traces behind.
    print(f"FP8 weights and activations: {perplexity_as_on_hopper(name, content):.4f}")
