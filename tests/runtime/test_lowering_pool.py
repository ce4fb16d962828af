import re
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxmind import LLM, SamplingParams
from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.config import EngineConfig
from jaxmind.layers.sharding import TP, Placement
from jaxmind.models.families import read_spec
from jaxmind.runtime import host, lowering_pool
from jaxmind.runtime.adapter_store import AdapterRoom, declare_places
from jaxmind.runtime.engine_limits import engine_limits
from jaxmind.runtime.lowering_messages import LoweredProgram, pack
from jaxmind.runtime.lowering_pool import LoweringPool, count_workers
from jaxmind.runtime.programs import Key, Programs
from pallas_kernels import target
from tests.support.checkpoints import GEMMA3, PHI3, QWEN2_MOE, QWEN3_5, SHAPE, SMALL, random_prompts
from tests.support.compiles import assert_pool_stays_in_place, compilations
from tests.support.lowering import program_text, watch_lowering

ROOT, GIB = Path(__file__).parents[2], 2**30
CHEAP = [Key("admit"), Key("copy_page"), Key("install_constraints")]
INT4 = {"quant_method": "gptq", "group_size": 64, "desc_act": True}


def programs_of(shape=(), *, tp=1, dtype="float32", backend="xla", **settings):
    placement = Placement(Mesh(np.array(jax.devices()[-tp:]), (TP,)), jnp.dtype(dtype), backend)
    model = declared_decoder(read_spec(SHAPE | {"model_type": "llama"} | dict(shape)), placement)
    config = EngineConfig(**SMALL | settings)
    if config.enable_lora:
        declare_places(model, AdapterRoom(2, 8, config.slots))
    return Programs(model, config, engine_limits(model, config, 32), 128)


def lower_all(programs, keys):
    with closing(LoweringPool(1)) as workers:
        return dict(programs.lower_all(keys, workers))


@pytest.fixture
def seen(monkeypatch):
    return watch_lowering(monkeypatch, patient=True)


@pytest.fixture
def fake_worker(tmp_path, monkeypatch):
    def install(source):
        prelude = "import sys\nfrom multiprocessing.connection import Connection\n"
        prelude += "engine = Connection(int(sys.argv[1]))\nengine.recv_bytes()\n"
        (tmp_path / "fake_worker.py").write_text(prelude + source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(lowering_pool, "_MODULE", "fake_worker")

    return install


def test_a_worker_lowers_what_the_engine_would_under_the_callers_settings(seen):
    programs = programs_of(tp=2, logits_processor=lambda logits, state: logits)
    keys = [Key("sample", 4), Key("forward", 16), *CHEAP]
    with jax.default_matmul_precision("highest"):
        lowered = lower_all(programs, keys)
        texts = {key: programs.lower(key).as_text() for key in keys}
    assert seen.here == keys[:1]
    assert "HIGHEST" in texts[keys[1]]
    assert [key for key in keys if lowered[key].as_text() != texts[key]] == []
    assert seen.processes[0].poll() is not None


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("sys.exit('no such library')", "no such library"),
        ("engine.send_bytes(b''); engine.recv_bytes(); sys.exit(7)", "exit status"),
    ],
    ids=["at its start", "in a job"],
)
def test_the_engine_takes_over_from_a_worker_that_fails(seen, fake_worker, caplog, source, cause):
    fake_worker(source)
    assert list(lower_all(programs_of(), CHEAP)) == seen.here == CHEAP
    [warning] = caplog.messages
    assert cause in warning


def test_the_engine_does_not_wait_for_a_worker_to_come_up(fake_worker, monkeypatch):
    fake_worker("engine.recv_bytes()")
    seen = watch_lowering(monkeypatch, patient=False)
    assert list(lower_all(programs_of(), CHEAP)) == seen.here == CHEAP
    assert seen.processes[0].poll() is not None


@pytest.mark.parametrize("executable", ["", "/no/such/python"])
def test_without_an_interpreter_the_engine_lowers(seen, monkeypatch, caplog, executable):
    monkeypatch.setattr(sys, "executable", executable)
    assert list(lower_all(programs_of(), CHEAP)) == seen.here == CHEAP
    assert "lowering worker failed" in caplog.text


def test_no_worker_starts_for_few_programs_or_for_a_users_own_class(seen):
    class Own(EngineConfig):
        pass

    programs = programs_of()
    lower_all(programs, CHEAP[:2])
    programs._config = Own()
    lower_all(programs, CHEAP)
    assert (seen.here, seen.processes) == (CHEAP[:2] + CHEAP, [])


def test_a_users_function_is_never_sent():
    with pytest.raises(Exception, match="programs_of is not built in"):
        pack([programs_of])


@pytest.mark.parametrize(
    "family",
    [QWEN2_MOE, GEMMA3, PHI3, QWEN3_5, ("llama", {"quantization_config": INT4})],
    ids=lambda x: x[0],
)
def test_built_in_models_can_be_sent(family):
    programs = programs_of({"model_type": family[0]} | family[1])
    assert b"jaxmind.models.decoder" in pack(programs._for_workers().lower)


def test_a_model_with_adapters_can_be_sent():
    assert b"jaxmind.layers.lora" in pack(programs_of(enable_lora=True)._for_workers().lower)


def test_a_module_goes_only_into_a_program_of_its_signature():
    programs = programs_of()
    history = LoweredProgram.of(programs.lower(Key("write_history", 16)))
    with pytest.raises(ValueError, match="another signature"):
        history.adopt(programs._signature(Key("write_history", 32))[1])


def test_a_program_that_calls_back_stays_in_its_process():
    with pytest.raises(ValueError, match="host_callbacks"):
        LoweredProgram.of(jax.jit(lambda x: jax.debug.print("{}", x)).lower(1))


def test_traced_code_never_asks_jax_for_the_device():
    """In a worker, the answer would be a CPU."""
    asks = re.compile(r"jax\.(default_backend|devices|local_devices)\(|abstract_device")
    folders = "pallas_kernels", "jaxmind/layers", "jaxmind/models", "jaxmind/sampling"
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in files if asks.search(path.read_text())] == ["target.py"]


@pytest.mark.parametrize(
    ("platform", "backend", "cores", "gibibytes", "expected"),
    [
        ("gpu", "hopper", 16, 100, 8),
        ("gpu", "hopper", 200, 100, 8),
        ("gpu", "xla", 6, 100, 3),
        ("gpu", "hopper", 16, 9, 4),
        ("gpu", "hopper", 3, 100, 0),
        ("gpu", "portable", 16, 100, 0),
        ("cpu", "xla", 16, 100, 0),
    ],
)
def test_how_many_workers_start(monkeypatch, platform, backend, cores, gibibytes, expected):
    monkeypatch.setattr(lowering_pool, "usable_cores", lambda: cores)
    monkeypatch.setattr(lowering_pool, "spare_bytes", lambda: gibibytes * GIB)
    placement = partial(SimpleNamespace, platform=platform, backend=backend)
    assert count_workers(placement(processes=[0])) == expected
    assert count_workers(placement(processes=[0, 1])) == 0


@pytest.mark.parametrize(
    ("files", "cores", "gibibytes"),
    [
        ({}, 64, 100),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 64, 100),
        ({"cpu.max": "250000 100000", "memory.max": 8 * GIB, "memory.stat": f"anon {GIB}"}, 3, 7),
        ({"own": "0::/job/step", "job/cpu.max": "400000 100000", "job/memory.max": GIB}, 4, 1),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64, 100),
        (
            {
                "own": "4:memory:/job\n3:cpu,cpuacct:/job",
                "cpu/job/cpu.cfs_quota_us": 500000,
                "cpu/job/cpu.cfs_period_us": 100000,
                "memory/job/memory.limit_in_bytes": 6 * GIB,
                "memory/job/memory.stat": f"cache 5\ntotal_rss {2 * GIB}",
            },
            5,
            4,
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, files, cores, gibibytes):
    for name, content in (files | {"meminfo": f"MemAvailable: {100 * 2**20} kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(host, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert (host.usable_cores(), host.spare_bytes()) == (cores, gibibytes * GIB)


@pytest.mark.integration
@pytest.mark.warm_up
@pytest.mark.fused
def test_replicas_run_on_what_workers_have_lowered(tiny, seen, empty_store, monkeypatch):
    monkeypatch.setattr("jaxmind.engine.startup.count_workers", lambda _: 2)
    checkpoint, prompts = tiny(), random_prompts(9, 20)
    settings = SMALL | {"num_kvcache_blocks": 4096, "decode_burst": 2}
    settings |= {"tensor_parallel_size": 2, "data_parallel_size": 2}
    with LLM(checkpoint.folder, **settings) as llm:
        assert not seen.here
        assert [process.poll() is None for process in seen.processes] == [False, False]
        with compilations() as compiled:
            outputs = llm.generate(prompts, SamplingParams(0, 5))
        assert not compiled
        assert [x.token_ids for x in outputs] == [checkpoint.greedy(x, 5) for x in prompts]
        assert_pool_stays_in_place(llm)
    LLM(checkpoint.folder, **settings).close()
    assert (seen.here, len(seen.processes)) == ([], 2)  # A warm start has no workers.


@pytest.mark.integration
def test_a_worker_with_other_code_is_not_used(seen, monkeypatch, caplog):
    monkeypatch.setattr(lowering_pool, "imported_software", lambda: "an earlier release")
    assert list(lower_all(programs_of(), CHEAP)) == seen.here
    assert "another version of jaxmind" in caplog.text


@pytest.mark.integration
def test_workers_end_when_their_engine_is_killed(tiny, empty_store):
    script = f"""
from jaxmind import LLM
from jaxmind.engine import startup
from jaxmind.runtime import lowering_pool, platforms
startup.count_workers, platforms.CPU = lambda _: 1, platforms.ACCELERATOR
def stall(pool, connection):
    input(f"{{pool._workers[connection].process.pid}}\\n")
lowering_pool.LoweringPool._receive = stall
wait = lowering_pool.wait
lowering_pool.wait = lambda connections, _: wait(connections)
LLM({str(tiny().folder)!r}, **{SMALL})
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as engine:
        worker = int(engine.stdout.readline())
        assert is_running(worker)
        engine.kill()
    for _ in range(600):
        if not is_running(worker):
            return
        time.sleep(0.1)
    pytest.fail("the worker has outlived its engine")


def is_running(pid):
    try:
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.mosaic
@pytest.mark.parametrize(
    ("shape", "tp"),
    [
        ({"quantization_config": INT4}, 1),
        ({"model_type": QWEN2_MOE[0], **QWEN2_MOE[1], "hidden_size": 128}, 2),
    ],
    ids=["int4", "experts"],
)
def test_a_worker_lowers_the_same_kernels_for_the_engines_gpu(seen, monkeypatch, shape, tp):
    monkeypatch.setattr(Placement, "platform", "gpu")
    monkeypatch.setattr(target, "_assumed", target.Target("gpu", 114))
    monkeypatch.setattr(lowering_pool, "lowering_platform", lambda _: "cuda")
    shape = {"head_dim": 128, "hidden_size": 128, "intermediate_size": 384} | shape
    programs = programs_of(shape, tp=tp, dtype="bfloat16", backend="hopper", max_num_seqs=16)
    keys = [Key("decode", 16, shares=True), Key("forward", 16), Key("copy_page")]
    jax.clear_caches()  # Traces for other targets, before and after.
    lowered = lower_all(programs, keys)
    texts = {key: program_text(programs.lower(key, "cuda")) for key in keys}
    jax.clear_caches()
    assert not seen.here
    assert "gpu.launch" in texts[keys[0]]
    assert [key for key in keys if program_text(lowered[key]) != texts[key]] == []
