import os

import jax
import pytest

from tests.support import checkpoints

os.environ.setdefault("TQDM_DISABLE", "1")


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and config.option.markexpr != "gpu":
            item.add_marker(pytest.mark.skip(reason="run pytest -m gpu on a Hopper GPU"))
        if item.get_closest_marker("mosaic") and jax.__version_info__ < (0, 12):
            item.add_marker(pytest.mark.skip(reason="needs JAX 0.12, and so Python 3.12"))


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Tests share their programs with each other, but not with the user or an earlier run."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a tiny random checkpoint, once for each set of arguments."""
    made = {}

    def make(family="llama", **config):
        key = repr((family, config))
        if key not in made:
            made[key] = checkpoints.save_random(tmp_path_factory.mktemp(family), family, **config)
        return made[key]

    return make
