"""One case's soak, as long as it takes to meet every feature."""

from tests.support.soak.busy import BusyEngine
from tests.support.soak.requests import FEATURES
from tests.support.soak.solo import SoloEngine


def run_busy(model):
    """Without speculation, and then with it."""
    case, samples = model.case, []
    for speculation, count in (None, case.requests), (case.speculation, 2 * len(FEATURES)):
        busy = BusyEngine(model, speculation)
        with busy.llm:
            samples += busy.run(seed=case.tp, indices=range(count))
            busy.assert_nothing_is_held()
            busy.assert_was_stressed()
    return samples


def assert_equal_to_solo_runs(model, samples):
    solo = SoloEngine(model)
    with solo.llm:
        for sample in samples:
            solo.check(sample)
    assert solo.seen["stop"] and solo.seen["length"] and solo.seen["abort"]
    assert solo.seen["spanning updates"] > solo.seen["keeping KV"] > 5
