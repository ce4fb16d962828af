import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import jax
import jax.numpy as jnp
import pytest
from jax._src import config

from jaxmind import LLM, SamplingParams
from jaxmind.runtime import compilation_cache, program_store
from jaxmind.runtime.programs import Programs
from tests.support.checkpoints import SMALL, random_prompts
from tests.support.compiles import compilations

UNSHARED = SMALL | {"max_num_seqs": 7, "num_kvcache_blocks": 13}  # No other test's programs.
PROGRAMS = 5  # For one token: the admission, its tokens, its pages, the forward pass, the sampler.


@contextmanager
def jax_option(name, value):
    """For the whole process. JAX's own context managers would miss the engine's thread."""
    usual = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, usual)


@pytest.fixture
def engines(empty_store):
    empty_store.parent.mkdir()
    return empty_store


@pytest.fixture
def start(tiny, monkeypatch):
    """Runs an engine for one token, and counts the programs that it has lowered."""
    lower, lowered = Programs.lower, []
    monkeypatch.setattr(Programs, "lower", lambda *a: lowered.append(a) or lower(*a))

    def run(**settings):
        lowered.clear()
        checkpoint, [prompt] = tiny(), random_prompts(9)
        with LLM(checkpoint.folder, **UNSHARED | settings) as llm:
            [output] = llm.generate([prompt], SamplingParams(0, 1))
        assert settings or output.token_ids == checkpoint.greedy(prompt, 1)
        return len(lowered)

    return run


def test_a_second_start_lowers_nothing_unless_an_ingredient_has_changed(
    engines, start, monkeypatch
):
    assert [start(), start()] == [PROGRAMS, 0]
    assert start(hf_overrides={"rms_norm_eps": 0.1}) == PROGRAMS
    with jax_option("jax_default_matmul_precision", "highest"):
        assert start() == PROGRAMS
    monkeypatch.setattr(program_store, "_software", lambda: "a later release")
    assert start() == PROGRAMS
    assert len(list(engines.iterdir())) == 3


def test_settings_that_only_the_host_reads_share_programs(engines, start):
    assert [start(), start(enable_prefix_caching=False, async_scheduling=False)] == [PROGRAMS, 0]


@pytest.mark.parametrize("fact", ["IMPORTED_AT", "IMPORTED_FROM", "XLA_FLAGS_AT_IMPORT"])
def test_after_a_change_under_a_running_process_the_store_is_left_alone(
    engines, start, monkeypatch, caplog, fact
):
    monkeypatch.setattr(program_store, fact, 0)
    assert start(max_num_seqs=4, num_kvcache_blocks=32) == PROGRAMS
    assert not engines.exists() and "changed after the import" in caplog.text


def test_a_program_is_filed_under_the_settings_that_it_was_lowered_with(engines, start, tiny):
    with (
        LLM(tiny().folder, **UNSHARED) as llm,
        jax_option("jax_default_matmul_precision", "highest"),
    ):
        llm.generate(random_prompts(9), SamplingParams(0, 1))
    assert start() == PROGRAMS


def test_a_damaged_program_is_compiled_again(engines, start, caplog):
    start()
    first, second, *_ = engines.glob("*/*")
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    second.write_bytes(b"")
    assert [start(), start()] == [2, 0]
    assert caplog.text.count("does not match its checksum") == 2


def test_the_least_recently_used_programs_make_room(engines, start):
    def stored():
        return {path: path.stat().st_size for path in engines.glob("*/*")}

    start()
    used = stored()
    for path in used:
        os.utime(path, (1, 1))
    idle = [engines / str(age) / "program" for age in range(3)]
    for age, path in enumerate(idle):
        path.parent.mkdir()
        path.write_bytes(bytes(10**7))
        os.utime(path, (1000 - age,) * 2)
    assert start() == 0  # Using them makes them the newest.
    limit = 2 * 10**7
    with jax_option("jax_compilation_cache_max_size", limit):
        start()  # JAX's settings are part of a program's name, so this one writes.
    assert sum(stored().values()) <= limit
    assert used.keys() <= stored().keys()
    assert [path.parent.exists() for path in idle] == [True, False, False]


def test_a_burst_of_another_length_is_another_program(engines, tiny):
    for burst in (2, 3):
        with LLM(tiny().folder, decode_burst=burst, **UNSHARED) as llm:
            deltas = llm.stream([[1, 2]], SamplingParams(0, 7))
            assert [len(delta.token_ids) for delta in deltas] == [1] + [burst] * (6 // burst)
    assert len(list(engines.glob("*/*"))) == PROGRAMS + 2


def test_how_seeds_are_made_shapes_no_program(engines, start):
    assert start() > 0
    assert start(mix_prompt_into_seed=False) == 0


def test_a_start_scans_even_a_full_cache_once(engines, start, monkeypatch):
    limit, size = 10**8, 10**5
    (engines / "idle").mkdir(parents=True)
    for name in range(limit // size):
        with (engines / "idle" / str(name)).open("wb") as file:
            file.truncate(size)
    scans = []
    monkeypatch.setattr(
        program_store, "evict", lambda root: scans.append(root) or compilation_cache.evict(root)
    )
    with jax_option("jax_compilation_cache_max_size", limit):
        assert start() > 1
    assert scans == [engines]
    assert 0.8 * limit < sum(path.stat().st_size for path in engines.glob("*/*")) <= limit


def test_a_logits_processor_is_known_by_what_it_does(engines, tiny):
    def run(token, speak=False):
        def force(logits, _):
            if speak:
                jax.debug.callback(lambda: None)
            return logits + 100 * (jnp.arange(len(logits)) == token)

        with LLM(tiny().folder, logits_processor=force, **UNSHARED) as llm, compilations() as seen:
            [output] = llm.generate(random_prompts(9), SamplingParams(0, 1))
        assert output.token_ids == [token]
        return len(seen), len(list(engines.glob("*/*")))

    # Each pair counts the programs that were compiled, and those that are kept.
    assert run(5)[1] == 6  # JAX may still hold the small programs of another test.
    assert [run(5), run(6), run(6, speak=True)] == [(0, 6), (1, 7), (1, 7)]


@pytest.mark.parametrize(
    ("platform", "options", "folder"),
    [
        *((platform, {}, "/caches/jaxmind/programs") for platform in ("cpu", "gpu", "tpu")),
        ("gpu", {"compilation_cache_dir": "/chosen"}, "/chosen/jaxmind-engines"),
        ("cpu", {"compilation_cache_dir": "/chosen"}, None),
        ("gpu", {"compilation_cache_dir": "gs://bucket"}, None),
        ("gpu", {"enable_compilation_cache": False}, None),
        ("gpu", {"enable_compilation_cache": False, "compilation_cache_dir": "/chosen"}, None),
        ("gpu", {"compilation_cache_max_size": 0}, None),
    ],
)
def test_where_programs_are_kept(monkeypatch, platform, options, folder):
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    with ExitStack() as stack:
        for name, value in ({"compilation_cache_dir": None} | options).items():
            stack.enter_context(getattr(config, name)(value))
        found = compilation_cache.cache_folder(platform)
    assert (found and str(found)) == folder


@pytest.mark.integration
def test_by_default_jaxs_own_cache_and_settings_are_left_alone(tiny, tmp_path):
    program = f"""
import sys, jax
from jaxmind import LLM, SamplingParams
from tests.support.compiles import compilations

before = dict(jax.config.values)
llm = LLM(sys.argv[1], **{SMALL})
with compilations() as seen:
    [output] = llm.generate([[1, 2]], SamplingParams(0, 3))
jax.jit(lambda x: x + 1)(1)
print(jax.config.values == before, len(seen), output.token_ids)
"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for compiled in (6, 0):
        command = [sys.executable, "-c", program, str(tiny().folder)]
        printed = subprocess.check_output(command, env=environment, text=True)
        assert printed == f"True {compiled} {tiny().greedy([1, 2], 3)}\n"
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 6


def test_a_store_that_cannot_be_written_is_one_warning(engines, start, caplog):
    engines.touch()
    assert start() == PROGRAMS
    assert caplog.text.count("Cannot keep compiled programs") == 1
    engines.unlink()
    assert [start(), start()] == [PROGRAMS, 0]
