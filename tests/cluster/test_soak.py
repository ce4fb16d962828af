"""The soak of `tests/support/soak`, in an engine that has one device in each of two processes."""

from pathlib import Path

import jax
import pytest

from jaxmind import Engine, TurbomindEngineConfig
from tests.support.engines import engine_defaults
from tests.support.processes import results_of
from tests.support.soak.cases import CASES, Model
from tests.support.soak.short import assert_equal_to_solo_runs, run_busy

pytestmark = pytest.mark.integration


def soak(name, scratch):
    """Returns what the caller has seen of each sample."""
    model = Model(CASES[name], Path(scratch))
    with pytest.raises(ValueError, match="Engine run within one process"):  # So do its sessions.
        Engine(model.folder, TurbomindEngineConfig(tp=2))
    with engine_defaults({"shares_prefixes"}):
        samples = run_busy(model)
        if jax.process_index() == 0:  # Only the leader knows when each sample was admitted.
            assert_equal_to_solo_runs(model, samples)
    return [
        [(each.token_ids, each.token_versions, each.text, each.finish_reason) for each in updates]
        for updates, *_ in samples
    ]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.processes > 1])
def test_each_result_equals_its_solo_run_in_every_process(tiny, tmp_path, name):
    model = Model.save(CASES[name], tiny, tmp_path)
    leader, follower = results_of(soak, tmp_path, name, model.scratch, devices=1)
    assert leader == follower
