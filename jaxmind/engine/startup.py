"""From a model's name to a loop that is ready to run. Cheap checks come before costly work."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jaxmind.checkpoint.loader import load_decoder, random_decoder
from jaxmind.checkpoint.source import Source
from jaxmind.config import EngineConfig
from jaxmind.engine.intake import Intake
from jaxmind.engine.loop import Loop
from jaxmind.models.decoder import Decoder
from jaxmind.models.families import read_spec
from jaxmind.runtime.compilation_cache import enable_compilation_cache
from jaxmind.runtime.devices import choose_placement, own_jax_settings
from jaxmind.runtime.memory import check_weights_fit
from jaxmind.runtime.runner import Runner
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.validation import check_int


def start_engine(model: str | os.PathLike[str], config: EngineConfig) -> tuple[Intake, Loop]:
    source = Source.find(model, config.revision, config.download_dir)
    hf_config = source.read_json("config.json")
    spec = read_spec(hf_config)
    on = choose_placement(config, hf_config, spec.attention.head_dim)
    check_weights_fit(Decoder(spec, on))
    enable_compilation_cache()

    if config.trust_remote_code:
        source.fetch(["*.py"])
    generation_config = source.read_json("generation_config.json", optional=True)
    eos_ids = {*_eos_ids(hf_config), *_eos_ids(generation_config)}

    try:
        # Importing transformers takes as long as loading a small model does.
        with ThreadPoolExecutor(1) as background, own_jax_settings(on):
            loading = background.submit(Tokenizer.load, source.folder, config.trust_remote_code)
            dummy = config.load_format == "dummy"
            decoder = random_decoder(spec, on) if dummy else load_decoder(source, spec, on)
            runner = Runner(decoder, config)
            tokenizer = loading.result()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(
            f"{model} does not fit in device memory: free some, raise tensor_parallel_size, "
            f"or adjust gpu_memory_utilization ({str(error).splitlines()[0]})"
        ) from error
    if tokenizer and tokenizer.eos_id is not None:
        eos_ids.add(tokenizer.eos_id)
    # Some configs give -1, or an id past the vocabulary, to say that there is none.
    eos_ids = {token for token in eos_ids if 0 <= token < spec.vocab}
    return Intake(decoder.spec, tokenizer, frozenset(eos_ids), runner.limit), Loop(runner, config)


def _eos_ids(config: dict[str, Any]) -> Iterator[int]:
    ids = config.get("eos_token_id")
    for token in ids if isinstance(ids, list) else [ids]:
        if token is not None:
            yield check_int("eos_token_id", token)
