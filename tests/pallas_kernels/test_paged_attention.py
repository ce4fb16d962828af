from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from pallas_kernels.paged_attention import hopper_obstacle, plan_ragged
from tests.support.attention import CASES, Case

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_xla(case):
    replace(case, dtype="float32").check("xla")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_xla_in_half_precision_with_an_odd_head_size(dtype):
    Case((70, 33, 9, 120, 64, 1), (5, 33, 1, 1, 1, 1), head_dim=96, dtype=dtype).check("xla")


@pytest.mark.mosaic
@every_case
def test_hopper_in_the_interpreter(case):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    checks = plgpu.InterpretGPUParams(
        detect_races=True, on_race="raise", uninitialized_memory="nan"
    )
    with plgpu.force_gpu_interpret_mode(checks):
        case.check("hopper")


@pytest.mark.mosaic
@every_case
def test_hopper_lowers_for_cuda(case):
    lowered = case.attend("hopper").trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


def test_xla_memory_does_not_follow_the_page_table():
    case = Case((20, 40), dtype="float32")
    *arguments, table = case.build()[0]

    def scratch(table):
        compiled = case.attend("xla").lower(*arguments, table).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    wide = np.pad(table, ((0, 0), (0, 4096)))
    assert scratch(wide) - scratch(table) <= 2 * wide.nbytes


@pytest.mark.parametrize("group", [1, 3, 8, 64])
def test_tiles_cover_each_token_once(group):
    plan = jax.jit(plan_ragged, static_argnames=("page_size", "tokens", "group"))
    rng = np.random.default_rng(group)
    for _ in range(50):
        lens = rng.multinomial(rng.integers(0, 201), rng.dirichlet(np.ones(9) / 2))
        tiles = plan(lens, lens * 2, np.zeros((9, 1), int), page_size=16, tokens=200, group=group)
        spans = zip(tiles.start.tolist(), tiles.count.tolist(), strict=True)
        assert sorted(t for start, n in spans for t in range(start, start + n)) == list(range(200))


def test_shapes_are_checked_at_the_door():
    case = Case((20,))
    q, *rest = case.build()[0]
    with pytest.raises(AssertionError, match="Chex"):
        case.attend("xla")(q[..., :32], *rest)


def test_obstacles_name_their_cause(monkeypatch):
    h100 = SimpleNamespace(compute_capability="9.0", device_kind="H100")
    a100 = SimpleNamespace(compute_capability="8.0", device_kind="A100")
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert hopper_obstacle(h100, "bfloat16", 128) is None
    assert "A100" in hopper_obstacle(a100, "bfloat16", 128)
    assert "float32" in hopper_obstacle(h100, "float32", 128)
    assert "96" in hopper_obstacle(h100, "float16", 96)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "pip install -U" in hopper_obstacle(h100, "bfloat16", 128)
