"""Real processes on loopback, joined by jax.distributed, with two virtual CPU devices each."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

HEARTBEAT_SECONDS = 20


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def environment(devices=2):
    flags = "--xla_backend_optimization_level=0"
    own = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
    return os.environ | own | {"TQDM_DISABLE": "1"}


@contextmanager
def running(commands, logs, devices=2):
    """Process i writes its standard error to `logs / f"{i}.log"`. None outlives the block."""
    with ExitStack() as stack:
        processes = []
        for index, command in enumerate(commands):
            log = stack.enter_context(open(logs / f"{index}.log", "w"))
            options = {"env": environment(devices), "stdout": log, "stderr": log}
            processes.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(processes[-1].kill)
        yield processes


@contextmanager
def calling(function, folder, *arguments, count=2, devices=2):
    """Processes that each call `function` of a test module, with arguments that JSON can hold."""
    job = [function.__code__.co_filename, function.__name__, str(folder), free_address(), count]
    commands = [
        [sys.executable, "-m", __name__, json.dumps([*job, index, arguments], default=str)]
        for index in range(count)
    ]
    with running(commands, folder, devices) as processes:
        yield processes


def results_of(function, folder, *arguments, **sizes):
    """What `function` returns in each process."""
    with calling(function, folder, *arguments, **sizes) as processes:
        codes = [process.wait(900) for process in processes]
    logs = [(folder / f"{index}.log").read_text() for index in range(len(codes))]
    assert not any(codes), "\n".join(logs)
    return [json.loads((folder / f"{index}.json").read_text()) for index in range(len(codes))]


def _serve(path, name, folder, address, count, index, arguments):
    import faulthandler
    import runpy
    from pathlib import Path

    import jax

    from tests.support.engines import engine_defaults

    faulthandler.dump_traceback_later(850, exit=True)
    jax.distributed.initialize(
        address,
        count,
        index,
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=850,  # One may have more to do than the other.
    )
    with engine_defaults({"cpu_defaults"}):  # For its fewer buckets.
        result = runpy.run_path(path)[name](*arguments)
    Path(folder, f"{index}.json").write_text(json.dumps(result, default=lambda x: x.tolist()))


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
