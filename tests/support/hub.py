"""A made-up repository on the Hugging Face Hub."""

import shutil
from fnmatch import fnmatch
from types import SimpleNamespace


def serve(folder, snapshot, monkeypatch):
    """Returns the name of a repository with the files of `folder`. Downloads go to `snapshot`."""
    files = [x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()]

    def download(_, allow_patterns, **__):
        for name in files:
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(folder / name, snapshot / name)
        return snapshot

    tree = [SimpleNamespace(path=name) for name in files]
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(
        "huggingface_hub.get_cached_repo_tree", lambda *_, **__: tree, raising=False
    )
    return "org/model"
