"""Runs a workload on a peer (another engine), with its default settings and the same sampling.

No peer is a dependency of jaxmind, so each is imported only when it is used.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from jaxmind.jobs.workloads import TEMPERATURE, Run, Workload
from jaxmind.models.multimodal import is_multimodal

_STATIC_BATCH = 32
_ROUTER_GAIN = 2**16  # Brings the logits of vLLM's random routers to about 1.


class Peer(NamedTuple):
    # Takes a model's folder, and `max_model_len` with any of `settings`.
    open: Callable[[str, Mapping[str, Any]], AbstractContextManager[Run]]
    sampling: frozenset[str] = frozenset({"ignore_eos"})  # The fields that it can be given.
    settings: frozenset[str] = frozenset({"max_model_len"})

    @property
    def draws_random_weights(self) -> bool:
        return "load_format" in self.settings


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
    size = AutoConfig.from_pretrained(shape).get_text_config().vocab_size
    words = Tokenizer(models.BPE({f"t{token}": token for token in range(size)}, []))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t0").save_pretrained(folder)


@contextmanager
def _open_nano_vllm(folder: str, settings: Mapping[str, Any]) -> Iterator[Run]:
    from nanovllm import LLM, SamplingParams

    def run(workload: Workload) -> list[int]:
        params = [SamplingParams(TEMPERATURE, n, ignore_eos=True) for n in workload.output_lens]
        outputs = llm.generate(workload.prompts, params, use_tqdm=False)
        return [len(output["token_ids"]) for output in outputs]

    llm = LLM(folder, **settings)
    yield run


class VllmWorker:
    """Methods that vLLM adds to its workers."""

    get_model: Callable[[], Any]

    def spread_routers(self) -> None:
        """vLLM draws all weights so small that a router cannot tell tokens apart. They would all
        choose the same few experts, and a step would read only those."""
        model = self.get_model()
        for name, tensor in chain(model.named_parameters(), model.named_buffers()):
            if name.endswith((".gate.weight", ".router.weight")):
                tensor.data *= _ROUTER_GAIN
            elif name.endswith("bias"):  # It would outweigh the input that it is added to.
                tensor.data.zero_()
            elif name.endswith(".layer_scalar"):  # Within 14 layers, it would leave only zeros.
                tensor.data.fill_(1)


@contextmanager
def _open_vllm(folder: str, settings: Mapping[str, Any]) -> Iterator[Run]:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from vllm import LLM, SamplingParams

    def run(workload: Workload) -> list[int]:
        params = [
            SamplingParams(temperature=TEMPERATURE, max_tokens=n, **workload.sampling)
            for n in workload.output_lens
        ]
        prompts = [{"prompt_token_ids": prompt} for prompt in workload.prompts]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return [len(output.outputs[0].token_ids) for output in outputs]

    config = Path(folder, "config.json")
    if config.is_file() and is_multimodal(json.loads(config.read_bytes())):
        settings = {"language_model_only": True, **settings}  # As jaxmind, it loads no tower.
    if is_random := settings.get("load_format") == "dummy":
        settings = {"worker_extension_cls": f"{__name__}.{VllmWorker.__name__}", **settings}
    # Like jaxmind, it turns tokens into text only if the model has a tokenizer.
    llm = LLM(folder, skip_tokenizer_init=not any(Path(folder).glob("tokenizer*")), **settings)
    try:
        if is_random:
            llm.collective_rpc(VllmWorker.spread_routers.__name__)
        yield run
    finally:
        # Its engine is a process, which ours would otherwise wait for as it exits.
        llm.llm_engine.engine_core.shutdown()


@contextmanager
def _open_transformers(folder: str, settings: Mapping[str, Any]) -> Iterator[Run]:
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
    yield run


PEERS = {
    "vllm": Peer(
        _open_vllm,
        frozenset(
            {"ignore_eos", "top_k", "top_p", "repetition_penalty", "logprobs", "prompt_logprobs"}
        ),
        frozenset(
            {"max_model_len", "load_format", "quantization", "enable_expert_parallel"}
            | {"gpu_memory_utilization", "kv_cache_memory_bytes", "tensor_parallel_size"}
        ),
    ),
    "nano-vllm": Peer(_open_nano_vllm),
    "transformers": Peer(_open_transformers),
}
