"""From a model's files to replicas that are ready to run. Cheap checks come before costly work."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax

from jaxmind.checkpoint.dummy import declared_decoder, random_decoder
from jaxmind.checkpoint.loader import load_decoder
from jaxmind.checkpoint.source import Source
from jaxmind.config import EngineConfig
from jaxmind.engine.gateway import Gateway
from jaxmind.engine.intake import Intake
from jaxmind.engine.loop import Loop
from jaxmind.layers.sharding import Placement
from jaxmind.models.families import read_spec
from jaxmind.models.spec import ModelSpec
from jaxmind.runtime.compilation_cache import enable_compilation_cache
from jaxmind.runtime.devices import choose_placements, own_jax_settings
from jaxmind.runtime.memory import check_weights_fit
from jaxmind.runtime.runner import Runner
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.validation import check_int

logger = logging.getLogger(__name__)


def start_engine(
    source: Source, hf_config: dict[str, Any], config: EngineConfig
) -> tuple[Intake, Gateway]:
    spec = replace(read_spec(hf_config), logn=config.use_logn_attn)
    placements = choose_placements(config, hf_config, spec.attention.head_dim)
    check_weights_fit(declared_decoder(spec, placements[0]), len(placements))
    if config.quant_policy == 4:
        logger.warning("quant_policy=4 costs some models most of their accuracy: compare with 8")
    enable_compilation_cache()

    if config.trust_remote_code:
        source.fetch(["*.py"])
    generation_config = source.read_json("generation_config.json", optional=True)
    eos_ids = {*_eos_ids(hf_config), *_eos_ids(generation_config)}

    try:
        # Importing transformers takes as long as loading a small model does.
        with ThreadPoolExecutor(1) as background:
            native = spec.naming == "internlm2"
            loading = background.submit(
                Tokenizer.load, source.folder, config.trust_remote_code, native=native
            )
            runners = [_start_runner(source, spec, on, config) for on in placements]
            tokenizer = loading.result()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        remedy = config.spell("raise tensor_parallel_size, or adjust gpu_memory_utilization")
        raise MemoryError(
            f"{source.repo or source.folder} does not fit in device memory: free some, "
            f"{remedy} ({str(error).splitlines()[0]})"
        ) from error
    if tokenizer and tokenizer.eos_id is not None:
        eos_ids.add(tokenizer.eos_id)
    # Some configs give -1, or an id past the vocabulary, to say that there is none.
    eos_ids = {token for token in eos_ids if 0 <= token < spec.vocab}
    limit = min(runner.limit for runner in runners)
    intake = Intake(spec, placements[0].dtype, tokenizer, frozenset(eos_ids), limit)
    return intake, Gateway([Loop(runner, config) for runner in runners])


def _start_runner(source: Source, spec: ModelSpec, on: Placement, config: EngineConfig) -> Runner:
    with own_jax_settings(on):
        dummy = config.load_format == "dummy"
        model = random_decoder(spec, on) if dummy else load_decoder(source, spec, on)
        slow = sum(not layer.has_kernel for layer in model.packed_layers())
        if slow and on.backend != "xla":
            logger.warning(
                "%d int4 layers have shapes that no kernel takes, and will be slow", slow
            )
        return Runner(model, config)


def _eos_ids(config: dict[str, Any]) -> Iterator[int]:
    ids = config.get("eos_token_id")
    for token in ids if isinstance(ids, list) else [ids]:
        if token is not None:
            yield check_int("eos_token_id", token)
