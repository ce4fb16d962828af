import logging
import os
import signal

import jax
import pytest

from jaxmind.runtime.programs import Programs
from tests.support import checkpoints, tokenizers

os.environ.setdefault("TQDM_DISABLE", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's idle threads spin, and starve XLA's.


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    if config.option.markexpr != "gpu":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)


def pytest_collection_modifyitems(config, items):
    # The slowest files go first, or one worker would finish them while the other idles.
    items.sort(key=lambda item: "smollm" not in item.path.name)
    for item in items:
        if item.get_closest_marker("gpu") and config.option.markexpr != "gpu":
            item.add_marker(pytest.mark.skip(reason="run pytest -m gpu on a Hopper GPU"))
        if item.get_closest_marker("integration") and config.option.markexpr != "integration":
            item.add_marker(pytest.mark.skip(reason="run pytest -m integration"))
        if item.get_closest_marker("mosaic") and jax.__version_info__ < (0, 12):
            item.add_marker(pytest.mark.skip(reason="needs JAX 0.12, and so Python 3.12"))


@pytest.fixture(scope="session", autouse=True)
def private_compilation_cache(tmp_path_factory):
    """Tests share their programs with each other, but not with the user or an earlier run."""
    run = tmp_path_factory.getbasetemp()
    folder = str((run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "programs")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def quick_compilation(request, monkeypatch):
    """Most test programs take far longer to optimise than to run. Tests that are marked, and
    those on a GPU, get the code that users get."""
    if not any(map(request.node.get_closest_marker, ("optimised", "gpu"))):
        options = {"xla_backend_optimization_level": 0}
        if jax.__version_info__ < (0, 11):
            options["xla_cpu_use_fusion_emitters"] = False
        monkeypatch.setattr(Programs, "_options", lambda *_: options)


@pytest.fixture(autouse=True)
def usual_log_level():
    """The command and the pipeline set it for the whole process."""
    yield
    logging.getLogger("jaxmind").setLevel(logging.NOTSET)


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


@pytest.fixture(scope="session")
def talker(tiny, tmp_path_factory):
    """The tiny Llama with a tokenizer, a chat template and three kinds of end-of-sequence id."""
    folder = tiny().copy(tmp_path_factory.mktemp("talker"), eos_token_id=100)
    (folder / "generation_config.json").write_text('{"eos_token_id": [100, 101]}')
    tokenizers.byte_level().save_pretrained(folder)
    return folder
