"""Times workloads on another engine, in a child process, so that its GPU memory is freed after."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby
from pathlib import Path

from jaxmind._package import CONFIGS
from jaxmind.checkpoint.source import Source
from jaxmind.jobs import peers
from jaxmind.jobs.bench import BenchResult, time_workload
from jaxmind.jobs.engines import BenchEngine
from jaxmind.jobs.workloads import BASIC_KINDS, check_workloads, kind_of, make_workload, shape_of


def run_peer(peer: str, names: Sequence[str], model: str | None) -> Iterator[BenchResult]:
    check_workloads(names, with_shape=not model)
    for name in names:
        if not suits_peers(name):
            raise ValueError(
                f"--engine {peer} cannot run {name}: peers run {', '.join(BASIC_KINDS)}, "
                "and int4 only from a real checkpoint, given as --model"
            )
    peers.check_installed(peer)
    for shape, group in groupby(names, shape_of):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                yield from process.submit(_time_peer, peer, list(group), model, shape).result()
            except Exception as error:  # Other engines raise errors of any type.
                raise ValueError(f"{peer} failed: {error!r}") from error


def suits_peers(name: str) -> bool:
    return kind_of(name) in BASIC_KINDS and not name.endswith("int4")


def _time_peer(peer: str, names: list[str], model: str | None, shape: str) -> list[BenchResult]:
    os.dup2(2, 1)  # Send the engine's prints to standard error. Standard output is for results.
    with tempfile.TemporaryDirectory() as folder:
        if model:
            source = Source.find(model, None, None)
            source.fetch(["*.safetensors"])
            folder = str(source.folder)
        else:
            peers.write_random_checkpoint(CONFIGS / "models" / shape, Path(folder))
        start = time.perf_counter()
        engine = BenchEngine(peers.MAX_LEN, peers.PEERS[peer](folder))
        startup, results = time.perf_counter() - start, []
        for name in names:
            workload = make_workload(kind_of(name))
            seconds = time_workload(engine, workload, compiles_lazily=False)
            results.append(
                BenchResult(peer, name, peers.device_name(), workload.tokens, seconds, startup)
            )
        return results
