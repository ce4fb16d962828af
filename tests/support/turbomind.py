"""Short ways to drive an Engine in tests."""

import threading
from contextlib import contextmanager

from jaxmind import Engine, GenerationConfig, SessionParam, Status, TurbomindEngineConfig
from tests.support.scheduling import rows_of

# The shapes of checkpoints.SMALL, so that both APIs share their compiled programs.
SMALL = {
    "session_len": 128,
    "max_batch_size": 4,
    "max_prefill_token_num": 12,
    "cache_block_seq_len": 16,
    "cache_max_entry_count": 32,
}
PATIENCE = 120


def small(**changes):
    return TurbomindEngineConfig(**SMALL | changes)


def start(folder, own=None, **changes):
    """`own` has settings that TurboMind lacks."""
    return Engine(folder, small(**changes), **own or {}).start()


def send(engine, ids, count=6, session=None, *, stream=False, callback=None, tensors=(), **config):
    request = engine.create_request()
    config = GenerationConfig(max_new_tokens=count, **config)
    tensors = {"input_ids": ids, **dict(tensors)}
    return request, request.forward(tensors, session, config, stream, callback=callback)


def run(engine, *arguments, **keywords):
    """A finished request's output, with all its tokens as `tokens`."""
    _, output = send(engine, *arguments, **keywords)
    state = output.wait(PATIENCE)
    assert state.status == Status.FINISH, state
    output.tokens = output.tensors["output_ids"][: state.seq_len].tolist()
    return output


def status(engine, *arguments, **keywords):
    return send(engine, *arguments, **keywords)[1].wait(PATIENCE).status


def later(session_id, step=-1, end=False):
    return SessionParam(session_id, step, start_flag=False, end_flag=end)


def runner(engine, replica=0):
    return engine.dispatcher.client.cores[replica].runner


@contextmanager
def steps_of(engine, replica=0):
    """Records each step as a list of (start, size)."""
    steps, target = [], runner(engine, replica)
    execute, scheduler = target.execute, engine.dispatcher.client.cores[replica].scheduler

    def record(step):
        steps.append([(start, size) for start, size, _ in rows_of(scheduler, step)])
        return execute(step)

    target.execute = record
    try:
        yield steps
    finally:
        del target.execute


@contextmanager
def held(engine, after=0, replica=0):
    """Stalls a replica as it starts a step, so that a test can act while a request surely runs."""
    target, reached, released, count = (
        runner(engine, replica),
        threading.Event(),
        threading.Event(),
        [0],
    )
    execute = target.execute

    def stall(step):
        count[0] += 1
        if count[0] > after:
            reached.set()
            assert released.wait(PATIENCE)
        return execute(step)

    target.execute = stall
    try:
        yield lambda: reached.wait(PATIENCE)
    finally:
        del target.execute
        released.set()


def assert_empty(engine):
    metrics = engine.get_schedule_metrics()
    assert (metrics.total_seqs, metrics.queued_requests, metrics.active_blocks) == (0, 0, 0)
    assert metrics.free_blocks + metrics.cached_blocks == metrics.total_blocks
    assert engine.config.enable_prefix_caching or not metrics.cached_blocks
