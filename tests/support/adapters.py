"""Random adapters, written by PEFT. Merged into transformers' model, each is its own reference."""

import copy
import json
import shutil
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file, save_file

from jaxmind import LoRARequest, SamplingParams
from jaxmind.checkpoint.adapter_factors import projection_shapes
from tests.support.checkpoints import SMALL, Checkpoint, random_prompts

WITH_LORA = SMALL | {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
WEIGHTS = "adapter_model.safetensors"


@dataclass
class SavedAdapter(Checkpoint):
    """`model` is the merged one."""

    @property
    def request(self):
        return LoRARequest(self.folder.name, 1, self.folder)

    @property
    def lora_config(self):
        return json.loads((self.folder / "adapter_config.json").read_text())

    def factors(self):
        return load_file(self.folder / WEIGHTS)

    def edited(self, folder, tensors=None, **changes):
        """A copy with other settings, and with further tensors. A tensor of None is left out."""
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(self.lora_config | changes))
        kept = {k: x for k, x in (self.factors() | (tensors or {})).items() if x is not None}
        save_file(kept, folder / WEIGHTS)
        return folder


def peft_model(checkpoint, seed=0, **config):
    import peft
    import torch

    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    model = peft.get_peft_model(copy.deepcopy(checkpoint.model), peft.LoraConfig(**config))
    for name, weight in model.named_parameters():
        if ".lora_" in name:  # B starts at zero, which would hide everything.
            weight.data.normal_(0, 0.15)
    model.peft_config["default"].base_model_name_or_path = str(checkpoint.folder)
    return model.eval()


def save_adapter(checkpoint, folder, seed=0, **config):
    model = peft_model(checkpoint, seed, **config)
    model.save_pretrained(folder)
    return SavedAdapter(folder, model.merge_and_unload())


def random_adapter(llm, seed):
    """Factors of rank 4 for every projection, where no reference is needed."""
    rng, factors = np.random.default_rng(seed), {}
    for module, (outputs, inputs) in projection_shapes(llm._inputs.spec).items():
        factors[f"{module}.lora_A"] = rng.normal(0, 0.15, (4, inputs))
        factors[f"{module}.lora_B"] = rng.normal(0, 0.15, (outputs, 4))
    return factors


def assert_each_follows(llm, choices, references, *, length=5):
    """One batch of equal prompts, each with its adapter, against the model that has it merged.
    A `length` of 1 compiles no program for decoding."""
    [prompt] = random_prompts(37)
    params = SamplingParams(0, length, logprobs=0)
    outputs = llm.generate([prompt] * len(choices), params, False, lora_request=choices)
    for output, reference in zip(outputs, references, strict=True):
        exact = reference.logprobs(prompt + output.token_ids[:-1])[len(prompt) - 1 :]
        np.testing.assert_allclose(output.logprobs, exact.max(axis=1), atol=2e-4)
        assert output.token_ids == exact.argmax(axis=1).tolist()
    return outputs
