"""Runs a workload on a peer (another engine), with its default settings and the same sampling.

No peer is a dependency of jaxmind, so each is imported only when it is used.
"""

import asyncio
import json
from collections.abc import Callable
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from jaxmind.jobs.workloads import TEMPERATURE, Run, Workload

MAX_LEN = 4096
_STATIC_BATCH = 32


def check_installed(peer: str) -> None:
    for module in (peer.replace("-", ""), "torch"):
        if not find_spec(module):
            raise ValueError(f"--engine {peer} needs the package {module}: install it")


def device_name() -> str:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"


def write_random_checkpoint(shape: Path, folder: Path) -> None:
    """Write random weights and a dummy tokenizer, since some peers cannot start without them."""
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shape)).save_pretrained(folder)
    torch.cuda.empty_cache()
    size = json.loads((shape / "config.json").read_text())["vocab_size"]
    words = Tokenizer(models.BPE({f"t{token}": token for token in range(size)}, []))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t0").save_pretrained(folder)


def _open_nano_vllm(folder: str) -> Run:
    from nanovllm import LLM, SamplingParams

    def run(workload: Workload) -> list[int]:
        params = [SamplingParams(TEMPERATURE, n, ignore_eos=True) for n in workload.output_lens]
        outputs = llm.generate(workload.prompts, params, use_tqdm=False)
        return [len(output["token_ids"]) for output in outputs]

    llm = LLM(folder, max_model_len=MAX_LEN)
    return run


def _open_vllm(folder: str) -> Run:
    from vllm import LLM, SamplingParams

    def run(workload: Workload) -> list[int]:
        params = [
            SamplingParams(temperature=TEMPERATURE, max_tokens=n, ignore_eos=True)
            for n in workload.output_lens
        ]
        prompts = [{"prompt_token_ids": prompt} for prompt in workload.prompts]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return [len(output.outputs[0].token_ids) for output in outputs]

    llm = LLM(folder, max_model_len=MAX_LEN)
    return run


def _open_lmdeploy(folder: str) -> Run:
    """Uses TurboMind directly, since LMDeploy's pipeline does not accept token ids."""
    from lmdeploy import GenerationConfig, TurbomindEngineConfig
    from lmdeploy.turbomind import TurboMind

    async def complete(prompt: list[int], length: int) -> int:
        config = GenerationConfig(
            max_new_tokens=length, do_sample=True, temperature=TEMPERATURE, top_k=0, ignore_eos=True
        )
        stream = engine.create_instance().async_stream_infer(
            next(sessions), input_ids=prompt, gen_config=config
        )
        return sum([len(output.token_ids) async for output in stream])

    async def complete_all(workload: Workload) -> list[int]:
        return await asyncio.gather(*map(complete, workload.prompts, workload.output_lens))

    sessions = count()
    engine = TurboMind.from_pretrained(
        folder, engine_config=TurbomindEngineConfig(session_len=MAX_LEN)
    )
    return lambda workload: asyncio.run(complete_all(workload))


def _open_transformers(folder: str) -> Run:
    """Uses static batches, in which every row runs for as long as the longest."""
    import torch
    from transformers import AutoModelForCausalLM

    def run(workload: Workload) -> list[int]:
        made = []
        for first in range(0, len(workload.prompts), _STATIC_BATCH):
            batch = slice(first, first + _STATIC_BATCH)
            prompts, lengths = workload.prompts[batch], workload.output_lens[batch]
            width = max(map(len, prompts))
            padded = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=device)
            tokens = model.generate(
                padded.clamp(min=0),
                attention_mask=padded >= 0,
                do_sample=True,
                temperature=TEMPERATURE,
                top_k=0,
                top_p=1.0,
                min_new_tokens=max(lengths),
                max_new_tokens=max(lengths),
                pad_token_id=0,
            ).tolist()
            made += [min(n, len(row) - width) for row, n in zip(tokens, lengths, strict=True)]
        return made

    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    return run


PEERS: dict[str, Callable[[str], Run]] = {
    "nano-vllm": _open_nano_vllm,
    "vllm": _open_vllm,
    "lmdeploy": _open_lmdeploy,
    "transformers": _open_transformers,
}
