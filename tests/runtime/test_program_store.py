import os

import jax
import pytest

from jaxmind import LLM, SamplingParams
from jaxmind.runtime import program_store
from jaxmind.runtime.programs import Programs
from tests.support.checkpoints import SMALL, random_prompts

UNSHARED = SMALL | {"max_num_seqs": 7, "num_kvcache_blocks": 13}  # No other test's programs.


@pytest.fixture
def engines(tmp_path, monkeypatch):
    """The store moves, while JAX's own cache stays where it has started."""
    monkeypatch.setattr(program_store, "_PLATFORMS", {"cpu"})
    original = jax.config.jax_compilation_cache_dir
    jax.jit(lambda: 0)()
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / "jaxmind-engines"
    jax.config.update("jax_compilation_cache_dir", original)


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
    assert [start(), start()] == [2, 0]
    assert start(hf_overrides={"rms_norm_eps": 0.1}) == 2
    with jax.default_matmul_precision("highest"):
        assert start() == 2
    monkeypatch.setattr(program_store, "_software", lambda: "a later release")
    assert start() == 2
    assert len(list(engines.iterdir())) == 3


def test_settings_that_only_the_host_reads_share_programs(engines, start):
    assert [start(), start(enable_prefix_caching=False, async_scheduling=False)] == [2, 0]


@pytest.mark.parametrize("fact", ["IMPORTED_AT", "IMPORTED_FROM", "XLA_FLAGS_AT_IMPORT"])
def test_after_a_change_under_a_running_process_the_store_is_left_alone(
    engines, start, monkeypatch, caplog, fact
):
    monkeypatch.setattr(program_store, fact, 0)
    assert start(max_num_seqs=4, num_kvcache_blocks=32) == 2
    assert not engines.exists() and "changed after the import" in caplog.text


def test_a_program_is_filed_under_the_settings_that_it_was_lowered_with(engines, start, tiny):
    with LLM(tiny().folder, **UNSHARED) as llm, jax.default_matmul_precision("highest"):
        llm.generate(random_prompts(9), SamplingParams(0, 1))
    assert start() == 2


def test_a_damaged_program_is_compiled_again(engines, start, caplog):
    start()
    first, second = engines.glob("*/*")
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    second.write_bytes(b"")
    assert [start(), start()] == [2, 0]
    assert caplog.text.count("does not match its checksum") == 2


def test_only_the_latest_engines_are_kept(engines, start):
    for age in range(40):
        (engines / str(age)).mkdir(parents=True)
        os.utime(engines / str(age), (1000 - age,) * 2)
    start()
    assert sorted(int(p.name) for p in engines.iterdir() if len(p.name) < 3) == list(range(31))


def test_a_store_that_cannot_be_written_is_one_warning(engines, start, caplog):
    engines.touch()
    assert start() == 2
    assert caplog.text.count("Cannot keep compiled programs") == 1
    engines.unlink()
    assert [start(), start()] == [2, 0]
