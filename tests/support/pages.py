"""Reads the Markdown pages, and runs their examples as a reader would."""

import os
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tests.support.plugin import ONE_THREAD

PATIENCE = 600  # Seconds for a block. It only keeps a broken example from hanging the tests.

_FENCE = re.compile(
    r"^(?:[ ]*<!-- not run: (?P<excuse>[^\n]+?) -->\s*\n)?"
    r"(?P<indent>[ ]*)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)
# Each reads the names of files, runs them in one scope, and answers each with an empty line.
_SHELL = 'set -euo pipefail; while read -r _block; do . "$_block" </dev/null >&2; echo; done'
_PYTHON = """
def _serve():
    import os, sys
    blocks, answers = os.fdopen(os.dup(0)), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0), os.dup2(2, 1)
    for line in blocks:
        with open(line.strip(), encoding="utf-8") as file:
            exec(compile(file.read(), file.name, "exec"), globals())
        os.write(answers, b"\\n")
_serve()
"""
INTERPRETERS = {"sh": ["bash", "-c", _SHELL], "python": [sys.executable, "-u", "-c", _PYTHON]}


class Block(NamedTuple):
    language: str
    line: int  # Of the opening fence.
    code: str
    excuse: str | None  # Why it is not run.


def blocks(page: Path) -> list[Block]:
    text = page.read_text(encoding="utf-8")
    return [
        Block(
            found["language"],
            text.count("\n", 0, found.start("code")),
            re.sub(f"(?m)^{found['indent']}", "", found["code"]),
            found["excuse"],
        )
        for found in _FENCE.finditer(text)
    ]


def examples(page: Path) -> list[Block]:
    return [block for block in blocks(page) if block.language in INTERPRETERS and not block.excuse]


def links(page: Path) -> list[str]:
    """Those that stay within the repository."""
    targets = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", _prose(page)))
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", _prose(page))
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{n}" if n else name for name in names for n in range(names.count(name))}


def run_examples(page: Path, scratch: Path) -> None:
    """In order, in the folder `work`. The blocks of a language share one process."""
    (folder := scratch / "work").mkdir(exist_ok=True)
    log, processes = scratch / "log", {}

    def check(passed, place):
        assert passed, f"{place} failed:\n{log.read_text(errors='replace')[-4000:]}"

    with log.open("wb") as output, _ending(processes):
        for block in examples(page):
            # With the page's name and line numbers, for the sake of error messages.
            script = scratch / f"{page.name}.{block.language}"
            script.write_text("\n" * block.line + block.code, encoding="utf-8")
            if block.language not in processes:
                processes[block.language] = _start(block.language, folder, output)
            process = processes[block.language]
            process.stdin.write(f"{script}\n".encode())
            answered = select.select([process.stdout], [], [], PATIENCE)[0]
            check(answered and process.stdout.read(1), f"{page.name}:{block.line}")
        for language, process in processes.items():
            process.stdin.close()
            check(process.wait(PATIENCE) == 0, f"leaving {language} after {page.name}")


def _start(language, folder, output):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.Popen(
        INTERPRETERS[language],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=output,
        cwd=folder,
        env=os.environ | {"PATH": path, "XLA_FLAGS": ONE_THREAD},  # Optimised, as for a reader.
        start_new_session=True,
    )


@contextmanager
def _ending(processes):
    """Each leads a group of its own, so a server that a failed page left running goes too."""
    try:
        yield
    finally:
        for process in processes.values():
            with process, suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _prose(page: Path) -> str:
    return _FENCE.sub("", page.read_text(encoding="utf-8"))
