"""Times workloads on another engine, in a child process, so that its GPU memory is freed after."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from jaxmind.checkpoint.source import Source
from jaxmind.config import EngineConfig
from jaxmind.jobs import peers
from jaxmind.jobs.bench import BenchResult, time_workload
from jaxmind.jobs.engines import BenchEngine
from jaxmind.jobs.workloads import (
    QUANTIZED_SHAPES,
    EnginePlan,
    check_workloads,
    kind_of,
    make_workload,
    plan_engines,
    sampling_of,
)

logger = logging.getLogger(__name__)

_SECONDS_TO_EXIT = 30


def run_peer(
    peer: str, names: Sequence[str], model: str | None, settings: Mapping[str, Any]
) -> Iterator[BenchResult]:
    """Yields each result as soon as it is measured. After a failure the other workloads still run,
    and the error is raised at the end."""
    check_workloads(names, with_shape=not model)
    if ours := [name for name in settings if name not in peers.PEERS[peer].settings]:
        raise ValueError(f"{peer} runs with its own defaults: leave out {', '.join(ours)}")
    EngineConfig.from_keywords(dict(settings))  # Checks their values.
    for name in names:
        if reason := obstacle(peer, name):
            raise ValueError(f"--engine {peer} cannot run {name}: {reason}")
    peers.check_installed(peer)
    missing, causes = list(names), []
    for plan in plan_engines(names, settings):
        for outcome in _run_in_child(peer, plan, model):
            if isinstance(outcome, BenchResult):
                missing.remove(outcome.workload)
                yield outcome
            else:
                causes.append(outcome)
    if missing:
        cause = causes[0] if causes else "its process died"
        raise ValueError(f"{peer} failed on {', '.join(missing)}: {cause}")


def obstacle(peer: str, name: str) -> str | None:
    """Why a peer cannot run a workload, if it cannot."""
    adapter = peers.PEERS[peer]
    if unknown := sorted(set(sampling_of(kind_of(name))) - adapter.sampling):
        return f"its adapter does not take {', '.join(unknown)}"
    if name.endswith(QUANTIZED_SHAPES) and not adapter.draws_random_weights:
        return "it needs a real quantized checkpoint, given as --model"
    return None


def _run_in_child(peer: str, plan: EnginePlan, model: str | None) -> Iterator[BenchResult | str]:
    """Results, and the messages of errors."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    # Not a daemon, since those may not have children, and vLLM does.
    child = context.Process(target=_time_peer, args=(peer, plan, model, writer))
    child.start()
    writer.close()
    try:
        with reader, suppress(EOFError):
            # If the child dies, its own children may keep the pipe open.
            while child.is_alive() or reader.poll():
                if reader.poll(0.2):
                    if (outcome := reader.recv()) is None:
                        break
                    yield outcome
    except BaseException:
        child.terminate()
        raise
    finally:
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while child.is_alive() and time.monotonic() < deadline:
            time.sleep(0.1)
        if child.is_alive():
            logger.warning("Killing %s, which has not exited", peer)
            child.kill()
        child.join()


def _time_peer(peer: str, plan: EnginePlan, model: str | None, parent: Connection) -> None:
    """Runs in the child. Its last message is None."""
    os.dup2(2, 1)  # Send the engine's prints to standard error. Standard output is for results.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the engine is shut down.
    adapter = peers.PEERS[peer]
    settings: dict[str, Any] = {"max_model_len": EngineConfig.max_model_len} | {
        name: value for name, value in plan.settings.items() if name in adapter.settings
    }
    with _reporting_errors(parent), _model_folder(adapter, plan, model) as folder:
        start = time.perf_counter()
        with adapter.open(str(folder), settings) as run:
            startup = time.perf_counter() - start
            engine = BenchEngine(settings["max_model_len"], run)
            for name in plan.names:
                with _reporting_errors(parent):
                    workload = make_workload(kind_of(name))
                    seconds = time_workload(engine, workload, compiles_lazily=False)
                    figures = workload.tokens, seconds, startup, engine.max_len
                    parent.send(BenchResult(peer, name, peers.device_name(), *figures))
    parent.send(None)


@contextmanager
def _model_folder(adapter: peers.Peer, plan: EnginePlan, model: str | None) -> Iterator[Path]:
    if plan.folder is None:
        assert model
        source = Source.find(model, None, None)
        if plan.settings.get("load_format") != "dummy":
            source.fetch(["*.safetensors"])
        yield source.folder
    elif adapter.draws_random_weights:
        yield plan.folder
    else:
        with tempfile.TemporaryDirectory() as folder:
            peers.write_random_checkpoint(plan.folder, Path(folder))
            yield Path(folder)


@contextmanager
def _reporting_errors(parent: Connection) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Other engines raise errors of any type.
        traceback.print_exc()
        parent.send(repr(error))
