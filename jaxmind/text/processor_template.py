"""The chat template that a multimodal repository keeps for its processor, and not its tokenizer."""

import json
from pathlib import Path
from typing import Any

from jaxmind.text.tokenizer_loading import find_beside

PROCESSOR_FILES = "chat_template.json", "processor_config.json"  # In transformers' order.


def adopt_processor_template(hf: Any) -> None:
    """Give a tokenizer that has no template the one beside it, in its folder or the hub's cache."""
    for name in PROCESSOR_FILES:
        if not hf.chat_template and (path := find_beside(hf, name)):
            hf.chat_template = _read_template(path)


def _read_template(path: Path) -> str | None:
    try:
        # From bytes, json detects UTF-8 with or without a BOM, and UTF-16.
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict) or not isinstance(content.get("chat_template"), str | None):
        raise ValueError(f"{path} must hold a JSON object, whose chat_template is a string")
    return content.get("chat_template")
