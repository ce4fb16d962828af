"""Evaluates checkpoints in turn on one engine, and sets their scores side by side."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from jaxmind.api.llm import LLM
from jaxmind.checkpoint.converted import is_converted
from jaxmind.checkpoint.finding import find_model_or_base
from jaxmind.checkpoint.source import Source
from jaxmind.checkpoint.weight_files import has_safetensors
from jaxmind.config import EngineConfig
from jaxmind.models.hf_config import as_dict
from jaxmind.text.processor_template import PROCESSOR_FILES

logger = logging.getLogger(__name__)

# An engine reads these once, at its start.
_READ_AT_START = (
    *("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "*.jinja", "*.tiktoken"),
    *("tekken.json", "tiktoken.model"),
    *PROCESSOR_FILES,
)
_ABOUT_THE_SAVE = ("_name_or_path", "transformers_version", "use_cache", "_from_model_config")


class EngineSeries:
    """Starts engines as `LLM` does. Where a checkpoint differs from the last only in its weights,
    or an adapter only in its factors, they are copied into the running engine. So each gets the
    results that it would get alone."""

    def __init__(self, start_engine: Callable[..., LLM] = LLM) -> None:
        self._start_engine = start_engine
        self._llm: LLM | None = None
        self._identity: object = None

    def start(self, model: str, **settings: Any) -> LLM:
        given = EngineConfig.from_keywords(settings)
        source, hf_config, config = find_model_or_base(model, given)
        adapter = None if given.lora_path else config.lora_path  # If `model` is one.
        base = (source.folder, _files_read_at_start(Path(adapter))) if adapter else None
        identity = _all_but_weights(source, hf_config, settings), base
        is_dense = not as_dict(source.read_json("config.json")).get("quantization_config")
        has_tensors = has_safetensors(source) and config.load_format != "dummy"
        can_copy = is_dense and has_tensors and not is_converted(source) and not config.revision
        if self._llm and (adapter or can_copy) and identity == self._identity:
            try:
                if adapter:
                    self._llm.update_adapter(None, adapter)
                else:
                    self._llm.update_weights(model)
                return self._llm
            except ValueError as error:  # As for a head that is no longer tied, or a higher rank.
                logger.info("Starting a new engine, since %s", error)
        elif self._llm:
            logger.info("Starting a new engine, since %s is more than new dense weights", model)
        self.close()
        self._llm, self._identity = self._start_engine(model, **settings), identity
        return self._llm

    def close(self) -> None:
        if self._llm:
            self._llm.close()
        self._llm = None


def comparison_table(runs: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Markdown, with a row for each metric, and a column for each name and its harness results."""
    metrics = dict.fromkeys(
        (task, key)
        for _, results in runs
        for task, scores in results["results"].items()
        for key in scores
        if "," in key and "_stderr," not in key
    )
    rows = [["Task", "Filter", "Metric", *(name for name, _ in runs)]]
    for task, key in metrics:
        metric, _, kind = key.partition(",")
        scores = (results["results"].get(task, {}) for _, results in runs)
        cells = (_cell(own.get(key), own.get(f"{metric}_stderr,{kind}")) for own in scores)
        rows.append([task, kind, metric, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _cell(value: object, error: object) -> str:
    text = f"{value:.4f}" if isinstance(value, float) else "" if value is None else str(value)
    return f"{text} ± {error:.4f}" if isinstance(error, float) else text


def _all_but_weights(
    source: Source, hf_config: dict[str, Any], settings: Mapping[str, Any]
) -> object:
    configs = [
        {name: value for name, value in each.items() if name not in _ABOUT_THE_SAVE}
        for each in (hf_config, source.read_json("generation_config.json", optional=True))
    ]
    return _files_read_at_start(source.folder), configs, dict(settings)


def _files_read_at_start(folder: Path) -> dict[str, bytes]:
    return {
        path.name: xxhash.xxh3_128_digest(path.read_bytes())
        for pattern in _READ_AT_START
        for path in folder.glob(pattern)
        if path.is_file()
    }
