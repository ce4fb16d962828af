"""What decides a running engine's results: its weights, tokenizer and settings, by content."""

import json
import logging
import uuid
from dataclasses import replace
from typing import Any

import xxhash

from jaxmind.config import EngineConfig
from jaxmind.engine.client import EngineClient
from jaxmind.engine.input_processor import InputProcessor
from jaxmind.engine.weight_updater import WeightUpdater
from jaxmind.runtime.weights_digest import describe_weights
from jaxmind.settings import values_where
from jaxmind.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def engine_fingerprint(
    inputs: InputProcessor, client: EngineClient, updater: WeightUpdater, config: EngineConfig
) -> str:
    settings = values_where(config, lambda each: each.changes_results)
    if config.logits_processor is not None:
        logger.warning("A logits_processor cannot be compared, so no earlier results are reused")
        settings["logits_processor"] = uuid.uuid4().hex
    with client.paused():  # Or an update could free the arrays while they are read.
        updater.check_complete()
        # A replica that spans processes needs all of them, though it may be first in only some.
        cores = client.cores if client.spans_processes else client.cores[:1]
        weights, *_ = [describe_weights(core.runner.model) for core in cores]
    tokenizer = inputs.tokenizer and _describe_tokenizer(inputs.tokenizer)
    spec = replace(inputs.spec, mtp=None)
    return digest([repr(spec), weights, tokenizer, sorted(inputs.eos_ids), settings])


def digest(content: Any) -> str:
    """Equal in every process, for plain values and containers of them."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True, default=repr).encode())


def _describe_tokenizer(tokenizer: Tokenizer) -> list[Any]:
    hf = tokenizer.hf
    if tokenizer.backend is not None:
        rules = tokenizer.backend.to_str()
    else:  # Its rules are code, so a sample of their work stands in for them.
        rules = [type(hf).__name__, hf.get_vocab(), tokenizer.encode(["It's  12.\n"])]
    return [rules, hf.special_tokens_map, hf.chat_template]
