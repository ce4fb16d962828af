"""Resolves a model's name to a local folder, downloading only the files that are needed."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxmind.validation import brief

logger = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]
_LISTED_DEPTH = 2  # Of subfolders: enough for checkpoint-500/policy/adapter_config.json.


@dataclass(frozen=True)
class Source:
    folder: Path
    repo: str | None = None  # The hub repository that `folder` is a snapshot of.
    download_dir: str | None = None

    @classmethod
    def find(
        cls, model: str | os.PathLike[str], revision: str | None, download_dir: str | None
    ) -> "Source":
        """Fetches no weights yet, so that an unsupported model is refused quickly."""
        if not isinstance(model, str | os.PathLike) or not (name := os.fspath(model)):
            raise ValueError(f"model={brief(model)} is invalid: use a folder or a hub id")
        if is_remote(name):
            raise ValueError(
                f"{name} is neither a local folder nor a hub id: copy it here, or if it is an "
                "Orbax checkpoint, give it to LLM.from_params or update_weights"
            )
        path = Path(name).expanduser()
        if path.is_dir():
            if revision:
                logger.warning("Ignoring revision=%r, since %s is a local folder", revision, name)
            return cls(path)
        if path.exists():
            raise ValueError(f"{name} is a file: give the folder that holds config.json")
        if (
            isinstance(model, os.PathLike)
            or name.startswith((".", "/", "~"))
            or name.count("/") > 1
        ):
            raise ValueError(f"there is no folder {name}")
        try:
            folder = _download(name, revision, download_dir, SMALL_FILES)
        except Exception as error:  # The hub client's errors have no common base.
            # If the hub is unreachable, a snapshot that another library cached may be enough.
            if not (cached := getattr(error, "snapshot_path", None)):
                cause = _why(error, revision)
                raise ValueError(f"{name!r} is not a folder, and {cause}") from error
            logger.warning("Going on with the cached files. %s", error)
            folder = Path(cached)
        return cls(folder, name, download_dir)

    @property
    def name(self) -> str:
        return self.repo or str(self.folder)

    @cached_property
    def files(self) -> frozenset[str]:
        """Relative paths, also of a repository's files that have not been downloaded."""
        listed = _repo_files(self.repo, self.folder.name, self.download_dir) if self.repo else []
        return frozenset([*_local_files(self.folder), *listed])

    def read_json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        path = self.folder / name
        if not path.is_file():
            if optional:
                return {}
            raise ValueError(f"{self.name} has no {name}")
        try:
            # From bytes, json detects UTF-8 with or without a BOM, and UTF-16.
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content

    def fetch(self, patterns: list[str]) -> None:
        missing = [pattern for pattern in patterns if not any(self.folder.glob(pattern))]
        if not (self.repo and missing):
            return
        try:
            # A snapshot's folder is named after its commit.
            _download(self.repo, self.folder.name, self.download_dir, missing)
        except Exception as error:
            cause = _why(error, self.folder.name)
            raise ValueError(f"{missing[0]} of {self.repo} is not cached, and {cause}") from error


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def _download(repo: str, revision: str | None, cache: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(repo, revision=revision, cache_dir=cache, allow_patterns=patterns)
    )


def _local_files(folder: Path) -> Iterator[str]:
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        place = Path(parent).relative_to(folder)
        descends = len(place.parts) < _LISTED_DEPTH
        subfolders[:] = [name for name in subfolders if descends and not name.startswith(".")]
        yield from ((place / name).as_posix() for name in files if not name.startswith("."))


def _repo_files(repo: str, commit: str, cache: str | None) -> list[str]:
    import huggingface_hub as hub

    try:
        # Recent clients keep the listing from the download, which saves a request.
        if cached_tree := getattr(hub, "get_cached_repo_tree", None):
            return [file.path for file in cached_tree(repo, revision=commit, cache_dir=cache)]
        return hub.list_repo_files(repo, revision=commit)
    except Exception as error:
        logger.info("Cannot list %s, so only its cached files count: %s", repo, error)
        return []


def _why(error: Exception, revision: str | None) -> str:
    """The hub client's own messages run to many lines, and often open with a bare status."""
    from huggingface_hub import constants, errors

    match error:
        case errors.GatedRepoError():
            return "it is gated: ask for access on its Hugging Face page, and run `hf auth login`"
        case errors.RepositoryNotFoundError():
            return (
                "the Hugging Face Hub has no such model: check the name, or if it is private, "
                "run `hf auth login`"
            )
        case errors.RevisionNotFoundError():
            return f"the Hugging Face Hub has no revision {revision!r} of it"
        case errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return "HF_HUB_OFFLINE forbids downloading it: unset that"
    cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
    return (
        "it could not be fetched from the Hugging Face Hub "
        f"(check the name, your access and the network): {cause}"
    )
