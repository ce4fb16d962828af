"""A batch job as its user describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxmind.jobs.batch.input_file import TABLES, InputFile, InputFiles
from jaxmind.protocol.columns import Columns
from jaxmind.protocol.job_parser import ChatDefaults, JobParser


@dataclass(frozen=True)
class ReadOptions:
    """The options that decide how the input's rows become requests."""

    prompt_column: str | None = None
    encoding: str | None = None
    chat: bool = False
    data_columns: list[str] = field(default_factory=list)
    setting_columns: list[str] = field(default_factory=list)
    sheet: str | None = None
    prompt_template: str | None = None
    id_column: str | None = None

    def open(self, paths: tuple[Path, ...]) -> InputFiles:
        template = self.parser(ChatDefaults()).template
        options = (
            self.prompt_column,
            self.encoding,
            self.sheet,
            template.columns if template else (),
        )
        return InputFiles(tuple(InputFile(path, *options) for path in paths))

    def parser(self, chat_defaults: ChatDefaults) -> JobParser:
        columns = Columns(self.prompt_column, (*self.data_columns,), (*self.setting_columns,))
        return JobParser.create(columns, self.chat, self.prompt_template, chat_defaults)


@dataclass(frozen=True)
class Job:
    model: str
    inputs: tuple[Path, ...]
    output: Path
    reading: ReadOptions = field(default_factory=ReadOptions)
    settings: Mapping[str, Any] = field(default_factory=dict)  # Only those that were given.
    sampling: Mapping[str, Any] = field(default_factory=dict)  # Only the fields that were given.
    shard: int = 0
    shards: int = 1
    chat_defaults: ChatDefaults = field(default_factory=ChatDefaults)
    retry_failed: bool = False

    def __post_init__(self) -> None:
        if (suffix := self.output.suffix.lower()) in (*TABLES, ".gz"):
            raise ValueError(f"the output is JSON Lines, never {suffix}: name it .jsonl")
