"""Lowers programs in other processes, since lowering holds the GIL and is most of a cold start.

Workers only save time: whatever they cannot lower is handed back to the caller. They never see a
GPU, and they exit when their connection closes, so none outlives the engine's process.
"""

import logging
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any, NamedTuple, TypeVar

import jax
from jax.stages import Lowered

from jaxmind.layers.sharding import Placement
from jaxmind.runtime.host import spare_bytes, usable_cores
from jaxmind.runtime.jax_internals import lowering_platform
from jaxmind.runtime.lowering_messages import LoweredProgram, Setup, pack, unpack
from jaxmind.runtime.program_store import imported_software
from pallas_kernels.backends import load_runtime
from pallas_kernels.target import current_target

logger = logging.getLogger(__name__)

Key = TypeVar("Key")

_MOST_WORKERS = 8  # More would only wait for the compiler, which needs the other cores.
_WORKER_BYTES = 2**31  # Several times what one takes, to leave room for loading and compiling.
_FEWEST_PROGRAMS = 3  # Fewer are lowered before a worker has imported JAX.
_MODULE = "jaxmind.runtime.lowering_worker"


def count_workers(placement: Placement) -> int:
    # A CPU compiles on first use. Triton needs the GPU in order to lower, while Mosaic GPU assumes
    # Hopper where it sees none.
    if placement.platform != "gpu" or placement.backend == "portable":
        return 0
    if len(placement.processes) > 1:  # A worker's program is for a mesh within one process.
        return 0
    count = min(_MOST_WORKERS, usable_cores() // 2, spare_bytes() // _WORKER_BYTES)
    return count if count > 1 else 0


class _Worker(NamedTuple):
    process: subprocess.Popen[bytes]
    output: IO[bytes]


class LoweringPool:
    """Starts its workers when programs are first missing, so a warm start has none. It serves all
    replicas of an engine, and one thread at a time."""

    def __init__(self, size: int) -> None:
        self._unstarted = size
        self._workers: dict[Connection, _Worker] = {}
        self._starting: list[Connection] = []
        self._idle: list[Connection] = []
        self._resources = ExitStack()
        self._has_warned = False

    def lower(
        self,
        function: Callable[[Key, str], Lowered],
        keys: Sequence[Key],
        placement: Placement,
        *,
        only_here: Sequence[Key] = (),
    ) -> Iterator[tuple[Key, LoweredProgram | None]]:
        """Every key, as a worker finishes `function(key, platform)`. With None, the caller is to
        lower it: so it does with `only_here`, and with others for as long as no worker is up."""
        waiting, here = deque(keys), deque(only_here)
        if not (job := self._prepare(function, len(keys), placement)):
            yield from ((key, None) for key in (*here, *waiting))
            return
        busy: dict[Connection, Key] = {}
        finished: deque[tuple[Key, bytes]] = deque()
        while waiting or here or busy or finished:
            timeout = None if busy and not (here or finished) else 0
            ready: list[Any] = wait([*self._starting, *busy], timeout)
            for connection in ready:
                reply = self._receive(connection)
                if connection not in busy:
                    self._starting.remove(connection)
                elif reply:
                    finished.append((busy.pop(connection), reply))
                else:
                    here.append(busy.pop(connection))
            while waiting and self._idle:
                busy[connection := self._idle.pop()] = key = waiting.popleft()
                _send(connection, (*job, key))
            if finished:
                key, reply = finished.popleft()
                yield key, unpack(reply, placement)
            elif here or (waiting and not busy):
                yield (here or waiting).popleft(), None

    def close(self) -> None:
        self._unstarted, self._starting, self._idle = 0, [], []
        self._resources.close()

    def warn(self, cause: object) -> None:
        level = logging.DEBUG if self._has_warned else logging.WARNING
        logger.log(level, "This start is slower, since a lowering worker failed: %s", cause)
        self._has_warned = True

    def _prepare(self, function: object, count: int, placement: Placement) -> tuple[bytes, ...]:
        """What a worker needs besides the key, or nothing if there will be no worker."""
        will_start = self._unstarted and count >= _FEWEST_PROGRAMS
        if not (will_start or self._starting or self._idle):
            return ()
        load_runtime(placement.backend)  # It defines options, and the compiler needs it.
        options = {**jax.config.values, "jax_default_device": None}
        try:
            job = pack(function), pack(options)
        except Exception as error:  # Pickling raises many kinds.
            logger.info("Lowering in this process alone: %s", error)
            return ()
        if self._unstarted:
            logger.info("Starting %d processes to lower programs", self._unstarted)
        try:
            while self._unstarted:
                self._unstarted -= 1
                self._start(placement)
        except OSError as error:
            self._unstarted = 0
            self.warn(error)
        return job

    def _start(self, placement: Placement) -> None:
        if not (software := imported_software()):
            raise OSError("the source or XLA_FLAGS changed after the import")
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("there is no Python interpreter to run")
        ours, theirs = Pipe()
        self._resources.enter_context(ours)
        with theirs:
            output = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", _MODULE, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=_environment(),
                process_group=0,  # Ctrl-C is the engine's to handle.
            )
        self._resources.callback(process.wait)
        self._resources.callback(process.kill)
        self._workers[ours] = _Worker(process, output)
        self._starting.append(ours)
        device = current_target(), lowering_platform(placement.mesh.devices.flat[0]), placement.tp
        layout = placement.dtype, placement.backend, placement.kv_bits
        _send(ours, Setup(software, *device, *layout, expert_parallel=placement.expert_parallel))

    def _receive(self, connection: Connection) -> bytes | None:
        """None if the worker has failed, which ends it."""
        try:
            reply = connection.recv_bytes()
        except (EOFError, OSError):
            self.warn(_last_words(self._workers[connection]))
            return None
        self._idle.append(connection)
        return reply


def _environment() -> dict[str, str]:
    # The flags are for the compiler, and one that only a plugin knows would end the worker.
    dropped = "XLA_FLAGS", "JAX_PLATFORM_NAME", "JAX_DEFAULT_DEVICE"
    return {name: value for name, value in os.environ.items() if name not in dropped} | {
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "OPENBLAS_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }


def _send(connection: Connection, message: object) -> None:
    with suppress(OSError):  # That the worker has ended shows when its reply is read.
        connection.send(message)


def _last_words(worker: _Worker) -> str:
    worker.process.kill()
    status = worker.process.wait()
    worker.output.seek(0)
    return worker.output.read().decode(errors="replace").strip() or f"exit status {status}"
