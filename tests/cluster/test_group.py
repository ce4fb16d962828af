"""The group and its channel, over a real coordinator. Threads stand in for the processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import jax
import pytest
from jaxlib import _jax

from jaxmind.engine.cluster import channel, tensors
from jaxmind.engine.cluster import group as group_module
from jaxmind.engine.cluster.group import ProcessGroup, ProcessLost
from tests.support.processes import free_address

PATIENCE = 60


@pytest.fixture(scope="module")
def store():
    service = _jax.get_distributed_runtime_service(address := free_address(), 1)
    client = _jax.get_distributed_runtime_client(address, 0)
    client.connect()
    yield client
    client.shutdown()
    service.shutdown()


@pytest.fixture
def groups(store, request):
    """Three, which must leave nothing in the store."""
    made = []
    for index in range(3):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax, "process_index", lambda index=index: index)
            patch.setattr(jax, "process_count", lambda: 3)
            patch.setattr(channel, "coordination_client", lambda: store)
            patch.setattr(channel, "_channels", iter([request.node.name]))
            made.append(ProcessGroup())
    yield made
    in_each(made, lambda group: (group.leave("has closed it"), group.join(PATIENCE)))
    assert store.key_value_dir_get_bytes(f"jaxmind/{request.node.name}") == []


def in_each(groups, function):
    """What each returns or raises."""
    with ThreadPoolExecutor(len(groups)) as threads:
        futures = [threads.submit(function, group) for group in groups]
    return [future.exception() or future.result() for future in futures]


def test_messages_of_any_size_arrive_in_order(groups, monkeypatch):
    monkeypatch.setattr(channel, "_PIECE_BYTES", 1000)
    received, sent = [], [bytes([size % 256]) * size for size in (0, 5000, *range(980, 1000), 1)]
    groups[1].handlers["data"] = received.append
    for data in sent:
        groups[0].send(("data", data), [1])
    assert in_each(groups, lambda group: group.exchange("next()", group.index)) == [[0, 1, 2]] * 3
    assert received == sent


def test_all_hear_of_a_difference_and_can_go_on(groups):
    numbers = []
    for group in groups:
        group.on_difference = numbers.append
    for error in in_each(groups, lambda group: group.agree("f()", {"x": group.index // 2})):
        assert "processes 0 and 2 differ in x (0 and 1), in f()" in str(error)
    for error in in_each(groups, lambda group: group.exchange("fgf"[group.index])):
        assert "process 0 is in f, and process 1 in g" in str(error)
    assert numbers == [1, 1, 1, 2, 2, 2]
    assert in_each(groups, lambda group: group.agree("f()", {}, offer=group.index)) == [0] * 3


def test_an_error_or_a_fact_in_one_process_raises_in_all(groups):
    def check(group, fact):
        with tensors.agreeing(group, "f()") as facts:
            if group.index == 2:
                facts["x"] = int(fact)

    *others, own = in_each(groups, lambda group: check(group, "?"))
    assert all(str(error) == f"f() has failed in process 2: {own}" for error in others)
    for error in in_each(groups, lambda group: check(group, "1")):
        assert "processes 0 and 2 differ in x (None and 1)" in str(error)


def test_one_that_fails_does_not_wait_forever_for_the_others(groups, monkeypatch):
    monkeypatch.setattr(tensors, "_PATIENCE", 0.01)
    with pytest.raises(MemoryError), tensors.agreeing(groups[0], "f()"):
        raise MemoryError
    assert groups[0].departed == {0: "has left during f()"}


def test_one_that_leaves_still_gets_the_steps_that_were_begun(groups):
    leader, follower, _ = groups
    steps, may_run = [], threading.Event()
    follower.handlers["step"] = lambda step: (may_run.wait(PATIENCE), steps.append(step))
    for step in range(3):
        leader.send_or_raise(("step", step), [1])
    follower.leave("has closed it")
    may_run.set()
    follower.join(PATIENCE)
    assert steps == [0, 1, 2]
    with pytest.raises(ProcessLost, match="process 1 has closed it"):
        leader.send_or_raise(("step", 3), [1])


def test_a_long_wait_names_the_process_and_ends_when_it_leaves(groups, monkeypatch):
    warnings = SimpleQueue()
    monkeypatch.setattr(group_module, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(group_module.logger, "warning", lambda text, *x: warnings.put(text % x))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(groups[0].exchange, "f()")
        warning = warnings.get(timeout=PATIENCE)
        groups[1].leave("has failed")
    assert warning == "Still waiting for process 1 to come to f()"
    assert "process 1 has failed" in str(waiting.exception())
