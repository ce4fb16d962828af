"""Finds this process's place among the others, and joins them through jax.distributed."""

import errno
import logging
import os
import re
import signal
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxmind.config import EngineConfig
from jaxmind.runtime.devices import start_backend_for
from jaxmind.runtime.jax_internals import SlurmCluster
from jaxmind.validation import brief

logger = logging.getLogger(__name__)

JOIN_SECONDS = 300
# JAX sends heartbeats from threads that need no GIL, so a process that is busy misses none.
HEARTBEAT_SECONDS = 30
# The wait for all to exit. It begins only when process 0 has finished its work.
_SHUTDOWN_SECONDS = 60


class Place(NamedTuple):
    address: str
    num_processes: int
    process_id: int
    shares_node: bool = False  # With other tasks of Slurm's. JAX then gives each one GPU.


def find_place(address: str | None, count: int | None, index: int | None) -> Place:
    """What is not given comes from Slurm's variables. JAX's other ways to detect a cluster are not
    used, since they may ask a cloud's metadata server."""
    address, shares_node = address or os.environ.get("JAX_COORDINATOR_ADDRESS"), False
    if address is None or count is None or index is None:
        if not SlurmCluster.is_env_present():
            raise ValueError(
                "several processes need --coordinator-address, --num-processes and --process-id: "
                "give all three, or start the command with Slurm's srun"
            )
        port = os.environ.get("JAX_COORDINATOR_PORT")
        address = address or SlurmCluster.get_coordinator_address(None, port)
        count = count or SlurmCluster.get_process_count()
        index = SlurmCluster.get_process_id() if index is None else index
        shares_node = SlurmCluster.get_process_count() > int(os.getenv("SLURM_STEP_NUM_NODES", 0))
    _split(address)
    if index >= count:
        raise ValueError(f"--process-id {index} is invalid: {count} processes are 0 to {count - 1}")
    return Place(address, count, index, shares_node)


def join(place: Place, config: EngineConfig) -> None:
    """Returns once JAX sees the devices of every process."""
    address, count, index, shares_node = place
    if index == 0:
        _check_free(address)
    logger.info(
        "Joining as process %d of %d, at %s, within %d s", index, count, address, JOIN_SECONDS
    )
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    # Python would not act on a Ctrl-C until the wait was over.
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            cluster_detection_method="slurm" if shares_node else "deactivate",
            coordinator_bind_address=address,
            initialization_timeout=JOIN_SECONDS,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
        )
        start_backend_for(config)
    finally:
        signal.signal(signal.SIGINT, previous)


def sizes_for(num_devices: int, settings: Mapping[str, Any]) -> dict[str, int]:
    """The sizes of an engine on all these devices. Replicas take those that `settings` leave."""
    tp, dp = settings.get("tensor_parallel_size"), settings.get("data_parallel_size")
    tp = tp or max(num_devices // (dp or num_devices), 1)
    dp = dp or max(num_devices // tp, 1)
    if tp * dp != num_devices:
        raise ValueError(
            f"the processes have {num_devices} devices in all, and --tensor-parallel-size {tp} x "
            f"--data-parallel-size {dp} is {tp * dp}: make the two multiply to {num_devices}"
        )
    return {"tensor_parallel_size": tp, "data_parallel_size": dp}


def _split(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", address, re.ASCII)
    if not (found and 0 < int(found[2]) < 2**16):
        raise ValueError(
            f"--coordinator-address {brief(address)} is invalid: use process 0's HOST:PORT"
        )
    return found[1].strip("[]"), int(found[2])


def _check_free(address: str) -> None:
    """JAX would crash, or would share the port with another job's coordinator."""
    host, port = _split(address)
    try:
        family, *_, own = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(own, family=family).close()
    except OSError as error:
        remedy = "another port" if error.errno == errno.EADDRINUSE else "an address of this host"
        raise OSError(
            f"process 0 cannot listen at {address} ({error.strerror}): "
            f"give --coordinator-address {remedy}"
        ) from None
