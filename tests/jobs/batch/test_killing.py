"""One job in real processes, stopped in every way in turn."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jaxmind.cli.commands import jaxmind

pytestmark = pytest.mark.integration

ROWS = [{"id": f"r{i}", "prompt_token_ids": [i % 7]} for i in range(400)]
# With no tokenizer, it starts without the seconds that importing transformers takes.
MODEL = Path(__file__).parents[2] / "data/batch-v1/model"
FLAGS = ["--seed=1", "--max-tokens=24"]
# Past `limit` a write is cut short and then fails, as on a full disk.
LAUNCHER = """
import resource, jaxmind.cli
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
jaxmind.cli.main()
"""


def test_every_row_appears_once_with_the_tokens_of_an_uninterrupted_run(
    batch, tmp_path, small_flags
):
    whole = batch(ROWS, *FLAGS, model=MODEL, out="whole.jsonl").records
    out = tmp_path / "out.jsonl"
    arguments = ["batch", MODEL, "-i", tmp_path / "in.jsonl", "-o", out, *FLAGS, *small_flags]

    def command(limit=1 << 30):
        launcher = LAUNCHER.format(limit=limit)
        return [sys.executable, "-c", launcher, *arguments]

    def written():
        return out.read_bytes().count(b"\n") if out.exists() else 0

    for stop in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        before = written()
        with subprocess.Popen(command(), stderr=subprocess.PIPE, text=True) as process:
            try:
                while written() < before + 10:
                    assert process.poll() is None, process.stderr.read()
                    time.sleep(0.005)
                process.send_signal(signal.SIGSTOP)  # So that it cannot finish meanwhile.
                assert "another process is writing" in batch_again(arguments)
                process.send_signal(stop)
                process.send_signal(signal.SIGCONT)
                log = process.communicate(timeout=60)[1]
            finally:
                process.kill()
        if stop == signal.SIGKILL:
            assert process.returncode == -stop
        else:
            assert process.returncode == 128 + stop and out.read_bytes().endswith(b"\n")
            assert re.search(f"{written()} of 400 rows .* stopped by {stop.name}", log)

    limit = out.stat().st_size + 1000
    full = subprocess.run(command(limit), capture_output=True, text=True, timeout=120)
    assert (full.returncode, out.stat().st_size) == (1, limit)
    assert "cannot write" in full.stderr and "Traceback" not in full.stderr

    assert batch(ROWS, *FLAGS, model=MODEL)[:2] == (0, whole)


def batch_again(arguments):
    with pytest.raises(ValueError) as refusal:
        jaxmind.main([*map(str, arguments)], standalone_mode=False)
    return str(refusal.value)
