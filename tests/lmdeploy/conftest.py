import gc

import pytest

from jaxmind import Engine, pipeline
from tests.support.turbomind import assert_empty, small


def left_empty(engine):
    """One engine serves many tests, and each must leave it empty, but for sessions 1 and 2."""
    yield engine
    for session_id in (1, 2):
        engine.create_request().end(session_id)
    assert_empty(engine)


@pytest.fixture(scope="session")
def shared_engine(tiny):
    with Engine(tiny().folder, small(), decode_burst=3) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield from left_empty(shared_engine)


@pytest.fixture(scope="session")
def shared_pipe(talker):
    with pipeline(talker, small(), decode_burst=3) as pipe:
        yield pipe


@pytest.fixture
def pipe(shared_pipe):
    yield shared_pipe
    if shared_pipe.engine.get_schedule_metrics().total_seqs:
        gc.collect()
    assert_empty(shared_pipe.engine)


@pytest.fixture(scope="session")
def shared_caching_engine(tiny):
    with Engine(tiny().folder, small(enable_prefix_caching=True)) as engine:
        yield engine


@pytest.fixture
def caching_engine(shared_caching_engine):
    """Its cache lasts from test to test, so each needs prompts of its own."""
    yield from left_empty(shared_caching_engine)
