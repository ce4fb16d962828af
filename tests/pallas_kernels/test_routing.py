from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.grouped_matmul import plan_groups
from tests.support.routing import CASES, choose_despite_nan

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@each_case
def test_xla(case):
    replace(case, dtype="float32").check("xla")


@pytest.mark.parametrize("backend", ["xla", "hopper"])
@pytest.mark.parametrize("tokens", [2, 50, 1500])
def test_a_plan_gives_each_live_choice_a_row_of_its_expert(tokens, backend):
    rng, experts = np.random.default_rng(0), 24
    chosen = np.int32([rng.permutation(experts - 2)[:3] for _ in range(tokens)])
    live = np.arange(tokens) % 3 != 1
    groups = plan_groups(jnp.where(live[:, None], chosen, experts), experts, backend)
    expert, token, row = map(np.asarray, groups)
    size = token.shape[1]

    assert (expert[row[live] // size] == chosen[live]).all()
    assert (token.ravel()[row[live]] == np.flatnonzero(live)[:, None]).all()
    assert (row[~live] >= token.size).all()
    # No tile is there without need, so an expert that only padding chose is not read.
    needed = -(-np.bincount(chosen[live].ravel(), minlength=experts) // size)
    spare = len(expert) - needed.sum()
    assert expert.tolist() == np.repeat(np.arange(experts + 1), [*needed, spare]).tolist()


@pytest.mark.mosaic
@each_case
def test_hopper_in_the_interpreter(case, interpreted):
    case.check("hopper")


@pytest.mark.mosaic
def test_hopper_chooses_distinct_experts_despite_nan(interpreted):
    assert choose_despite_nan("hopper") == [[0, 1, 2, 3]] * 4


@pytest.mark.mosaic
@each_case
def test_hopper_lowers_for_cuda(case):
    lowered = case.route("hopper").trace(*case.build()[0]).lower(lowering_platforms=("cuda",))
    assert ("mosaic_gpu" in lowered.as_text()) == (case.hidden % 64 == 0)
