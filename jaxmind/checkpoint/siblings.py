"""Explains the adapters and other weights that lie beside a model, and are not loaded."""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from jaxmind.checkpoint.adapter_config import MERGE
from jaxmind.checkpoint.source import Source
from jaxmind.validation import some

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ORBAX_MARKER = "_METADATA"

# These patterns match a file's name, without its folder.
_WEIGHTS = re.compile(r".*\.(safetensors(\.index\.json)?|bin|pt|pth|ckpt|msgpack|h5|npz|gguf|onnx)")
_ADAPTER = re.compile(r"(.*[_.-])?(adapters?|lora)([_.-].*)")
_TRAINER_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states).*|.*_optim_states.*"
)
_OTHER_RUNTIME = re.compile(r"consolidated.*|.*\.(gguf|onnx)")


def explain_unused(source: Source, used: Sequence[str]) -> None:
    """`used` lists the files that belong to the model. Messages name it by the first."""
    unused = source.files.difference(used)
    if adapters := [name for name in unused if is_adapter(name)]:
        logger.warning(
            "Loading %s WITHOUT its adapter (%s), unless a request or lora_path names that. "
            "To apply it to every request, give its folder as lora_path",
            source.name,
            some(adapters),
        )
    weights = {name for name in unused if is_weights(name)}
    copies = {name for name in weights if _is_a_copy(name, source)}
    if copies:
        logger.info("Not using %s of %s, which are in other formats", some(copies), source.name)
    if others := weights - copies:
        logger.warning(
            "Loading %s from %s, and not from %s. If those are the weights that you mean, "
            "give them a folder of their own, with config.json",
            source.name,
            used[0],
            some(others),
        )


def refuse_lone_adapter(source: Source) -> None:
    """Call this when a source holds no whole model, to say so if it holds an adapter."""
    if adapters := [name for name in source.files if is_adapter(name)]:
        base = source.read_json(ADAPTER_CONFIG, optional=True).get("base_model_name_or_path")
        raise ValueError(
            f"{source.name} holds an adapter ({some(adapters)}) for {base or 'another model'}, "
            f"and no whole model: give the adapter's folder to LLM or update_adapter, or {MERGE}"
        )


def orbax_markers(source: Source) -> list[str]:
    """The marker file of each Orbax checkpoint, by which messages name that checkpoint."""
    return [name for name in source.files if PurePosixPath(name).name == ORBAX_MARKER]


def is_adapter(name: str) -> bool:
    file = PurePosixPath(name).name
    if "merged" in file:
        return False
    return file == ADAPTER_CONFIG or bool(_ADAPTER.fullmatch(file) and _WEIGHTS.fullmatch(file))


def is_weights(name: str) -> bool:
    """Whether the file holds, or lists, weights of a whole model."""
    file = PurePosixPath(name).name
    if is_adapter(name) or _TRAINER_STATE.fullmatch(file):
        return False
    return file == ORBAX_MARKER or bool(_WEIGHTS.fullmatch(file))


def _is_a_copy(name: str, source: Source) -> bool:
    """Publishers upload one model in many formats. In a local folder, a PyTorch file may as well
    be a fine-tune that was saved over its base."""
    if source.repo and ".safetensors" not in name and not name.endswith(ORBAX_MARKER):
        return True
    if name.startswith(("original/", "metal/")):  # gpt-oss's files for OpenAI's own code.
        return True
    return bool(_OTHER_RUNTIME.fullmatch(PurePosixPath(name).name))
