import pytest

from jaxmind.runtime.devices import start_backend


@pytest.fixture(params=["hopper", "portable"])
def backend(request):
    if request.param == "portable":
        pytest.importorskip("jax_triton")
    return request.param


@pytest.fixture
def engine_sized_allocator():
    """For tests of kernels, which may be the first to start the GPU."""
    start_backend(0.9)
