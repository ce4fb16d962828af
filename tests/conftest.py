import gc
import logging
import os
import signal

import jax
import pytest
from huggingface_hub.constants import HF_HOME

from tests.support import checkpoints, engines, tokenizers
from tests.support.adapters import save_adapter

_SLOWEST_FILES = "docs", "parity", "smollm", "smollm_pipeline", "ray", "lm_eval", "programs"
_RANKS = {f"test_{name}": rank for rank, name in enumerate(_SLOWEST_FILES)}


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    if config.option.markexpr != "gpu":
        jax.config.update("jax_num_cpu_devices", 8)
        config.pluginmanager.register(EngineDefaults())


def pytest_collection_modifyitems(config, items):
    # The slowest files go first, or one worker would finish them while the other idles.
    items.sort(key=lambda item: _RANKS.get(item.path.stem, len(_RANKS)))
    for item in items:
        if item.get_closest_marker("gpu") and config.option.markexpr != "gpu":
            item.add_marker(pytest.mark.skip(reason="run pytest -m gpu on a Hopper GPU"))
        if item.get_closest_marker("integration") and config.option.markexpr != "integration":
            item.add_marker(pytest.mark.skip(reason="run pytest -m integration"))
        if item.get_closest_marker("mosaic") and jax.__version_info__ < (0, 11):
            item.add_marker(pytest.mark.skip(reason="needs JAX 0.11, and so Python 3.12"))


def pytest_collection_finish():
    gc.freeze()  # Tests that collect garbage need not walk the libraries.


class EngineDefaults:
    """A plugin of its own, since a conftest's hooks miss the fixtures of the whole session."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.markers = {marker.name for marker in item.iter_markers()}
        with engines.engine_defaults(self.markers):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        if fixturedef.scope == "function":
            return (yield)
        with engines.engine_defaults(self.markers, fixturedef.scope):
            return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_program_store(tmp_path_factory):
    """Tests share their programs with each other, but not with the user or an earlier run."""
    run = tmp_path_factory.getbasetemp()
    folder = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "caches"
    os.environ["XDG_CACHE_HOME"] = str(folder)
    os.environ["HF_HOME"] = HF_HOME  # Or the downloaded models would move too.
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    jax.config.update("jax_compilation_cache_dir", None)
    with engines.programs_in_memory(folder):
        yield folder


@pytest.fixture(scope="module", autouse=True)
def room_for_executables():
    engines.limit_mappings()


@pytest.fixture
def empty_store(tmp_path_factory, monkeypatch):
    """The folder of a program store that only this test uses."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(caches := tmp_path_factory.mktemp("caches")))
    return caches / "jaxmind" / "programs"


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


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """Three for the tiny Llama: on every projection, on some, and with patterns under rsLoRA."""
    patterns = {
        "rank_pattern": {"k_proj": 2, "^model.layers.1.mlp.up_proj": 8},
        "alpha_pattern": {r"layers\.0\.self_attn\..*": 1.5, "down_proj": 3},
    }
    configs = {
        "all": {},
        "some": {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": [0], "r": 8},
        "patterns": {"use_rslora": True, "lora_alpha": 2, **patterns},
    }
    return [
        save_adapter(tiny(), tmp_path_factory.mktemp(name), seed, **config)
        for seed, (name, config) in enumerate(configs.items())
    ]
