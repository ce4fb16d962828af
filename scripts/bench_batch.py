"""Peak memory and rate of `jaxmind batch` as the input grows.

    python scripts/bench_batch.py [--rows 10000 100000] [--kinds jsonl json csv.gz]

The model is tiny and random, and makes two tokens a row, so the runner's own costs show.
"""

import argparse
import csv
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}
FLAGS = [
    *("--load-format=dummy", "--seed=0", "--max-tokens=2", "--max-model-len=128"),
    *("--max-num-seqs=64", "--max-num-batched-tokens=256"),
    *("--kvcache-block-size=16", "--num-kvcache-blocks=256"),
]
# Makes rows large enough to notice if they were all kept in memory: 100 MB for 100,000.
PADDING = "x" * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    kinds = [kind + zipped for kind in ("jsonl", "json", "csv") for zipped in ("", ".gz")]
    parser.add_argument("--kinds", nargs="+", default=["jsonl"], choices=kinds)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch)
        (model / "config.json").write_text(json.dumps(CONFIG))
        # Fill the compilation cache first, since compiling would otherwise set the peak memory.
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        run(model, write_input(model / "warm-up.jsonl", 10_000))
        print("| Input | Rows | Peak memory | Rows/s | Whole command | Rerun when finished |")
        print("|---|---|---|---|---|---|")
        for kind in options.kinds:
            for rows in options.rows:
                source = write_input(model / f"{rows}.{kind}", rows)
                seconds, peak, summary = run(model, source)
                rerun_seconds, rerun_peak, _ = run(model, source)
                [rate] = re.findall(r"([\d,]+)\.\d rows/s", summary)
                cells = f"{peak:.0f} MiB | {rate} | {seconds:.1f} s"
                cells += f" | {rerun_seconds:.1f} s, {rerun_peak:.0f} MiB"
                print(f"| {kind} | {rows:,} | {cells} |", flush=True)


def write_input(path: Path, count: int) -> Path:
    """Write row by row to keep this process small: a child's peak memory starts at its parent's."""
    rows = (
        {"id": f"row-{i}", "prompt_token_ids": [*i.to_bytes(8)], "note": PADDING}
        for i in range(count)
    )
    with gzip.open(path, "wt") if path.suffix == ".gz" else path.open("w") as file:
        if ".csv" in path.suffixes:
            table = csv.DictWriter(file, ["id", "prompt_token_ids", "note"])
            table.writeheader()
            table.writerows(rows)
        elif ".json" in path.suffixes:
            file.writelines(("," if i else "[") + json.dumps(row) for i, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def run(model: Path, source: Path) -> tuple[float, float, str]:
    """Seconds, peak resident MiB, and the summary line."""
    files = ["-i", str(source), "-o", f"{source}.out.jsonl"]
    command = [sys.executable, "-m", "jaxmind", "batch", str(model), *files, *FLAGS]
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        log = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log)
    return time.perf_counter() - started, usage.ru_maxrss / 1024, log.splitlines()[-1]


if __name__ == "__main__":
    main()
