"""LMDeploy's way to describe a chat template: the strings around each role's messages."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from jaxmind.lmdeploy.keywords import Keywords
from jaxmind.validation import brief, check_choice, check_strings

_MAX_BYTES = 1 << 20
_MARKERS = ("system", "eosys", "user", "eoh", "assistant", "eoa", "tool", "eotool", "separator")
_BUILT_INTO_LMDEPLOY = (
    *("vicuna", "internlm", "baichuan2", "llama2", "codellama", "chatglm", "mistral", "mixtral"),
    *("cogvlm", "llava-v1", "llava-chatml", "internvl-zh", "deepseek-vl", "deepseek-vl2"),
)


@dataclass(slots=True)
class ChatTemplateConfig(Keywords):
    """A chat template made of markers. If no marker is set and `model_name` is `hf` or None, it
    only adjusts the model's own template."""

    model_name: str | None = None
    model_path: None = None
    system: str | None = None
    meta_instruction: str | None = None  # The system message of conversations that have none.
    eosys: str | None = None
    user: str | None = None
    eoh: str | None = None
    assistant: str | None = None
    eoa: str | None = None
    tool: str | None = None
    eotool: str | None = None
    separator: str | None = None
    capability: str | None = None
    stop_words: list[str] | None = None

    def __post_init__(self) -> None:
        self._refuse_changes_to(["model_path"])
        for name in ("model_name", "meta_instruction", *_MARKERS):
            if not isinstance(value := getattr(self, name), str | None):
                raise ValueError(f"{name}={brief(value)} is invalid: use a string")
        if self.model_name in _BUILT_INTO_LMDEPLOY:
            raise ValueError(
                f"the built-in template {self.model_name!r} is not supported: use 'hf' for the "
                "model's own, or give the markers under another name"
            )
        if self.model_name == "hf":
            self._refuse_changes_to(_MARKERS)
        check_choice("capability", self.capability, (None, "chat", "completion"))
        if self.stop_words is not None:
            self.stop_words = list(check_strings("stop_words", self.stop_words))

    @classmethod
    def from_json(cls, file_or_string: str | os.PathLike[str]) -> Self:
        content: Any = file_or_string
        if not (isinstance(content, str) and content.lstrip().startswith("{")):
            with Path(content).open("rb") as file:
                content = file.read(_MAX_BYTES + 1)
        where = f"the chat template {brief(file_or_string)}"
        if len(content) > _MAX_BYTES:
            raise ValueError(f"{where} is larger than the limit of 1 MiB")
        try:
            keywords = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where} is not valid JSON: {error}") from None
        if not isinstance(keywords, dict):
            raise ValueError(f"{where} must hold a JSON object")
        return cls(**keywords)

    def to_json(self, file_path: str | os.PathLike[str] | None = None) -> str:
        text = json.dumps(asdict(self), ensure_ascii=False, indent=4)
        if file_path:
            Path(file_path).write_text(text, encoding="utf-8")
        return text

    @property
    def is_custom(self) -> bool:
        return self.model_name not in (None, "hf") or any(getattr(self, n) for n in _MARKERS)

    def render(self, messages: list[dict[str, Any]]) -> str:
        """The prompt up to where the assistant writes next: after its opening marker, or at the end
        of the last message if that is the assistant's."""
        markers = {
            "system": (self.system, self.eosys),
            "user": (self.user, self.eoh),
            "assistant": (self.assistant, (self.eoa or "") + (self.separator or "")),
            "tool": (self.tool, self.eotool),
        }
        parts = []
        for message in messages:
            check_choice("a message's role", message["role"], tuple(markers))
            opening, closing = markers[message["role"]]
            parts += [opening, message.get("content"), closing]
        parts = parts[:-1] if messages[-1]["role"] == "assistant" else [*parts, self.assistant]
        return "".join(part or "" for part in parts)
