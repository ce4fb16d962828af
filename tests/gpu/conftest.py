import pytest

from jaxmind.runtime import platforms
from jaxmind.runtime.devices import start_backend
from jaxmind.runtime.programs import Programs


@pytest.fixture(params=["hopper", "portable"])
def backend(request):
    if request.param == "portable":
        pytest.importorskip("jax_triton")
    return request.param


@pytest.fixture
def engine_sized_allocator():
    """For tests of kernels, which may be the first to start the GPU."""
    start_backend(0.9)


@pytest.fixture(autouse=True)
def quick_starts(request, monkeypatch):
    """Compiling takes nearly all of these tests' time. So an engine that a test starts has no
    lowering workers, tunes no matmul, and warms up only if the test is marked for it. Those of
    shared fixtures start as a user's do."""
    monkeypatch.setattr("jaxmind.engine.startup.count_workers", lambda _: 0)
    monkeypatch.setattr(Programs, "_multiplies_few_rows", lambda *_: False)
    if not request.node.get_closest_marker("warm_up"):
        lazy = platforms.ACCELERATOR._replace(warms_up=False)
        monkeypatch.setattr(platforms, "ACCELERATOR", lazy)
