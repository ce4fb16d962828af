"""A long soak, which also watches memory: python -m tests.support.soak --requests 100000

The requests are shared among the cases of one process, and in each between an engine that
speculates and one that does not.
"""

import argparse
import gc
import os
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax

from tests.support.checkpoints import save_random
from tests.support.engines import engine_defaults
from tests.support.soak.busy import BusyEngine
from tests.support.soak.cases import CASES, Model
from tests.support.soak.solo import SoloEngine, versions_of

ROUND = 625  # Requests. After each round the engines drain, and are checked.


class Memory(NamedTuple):
    resident_kib: int
    python_blocks: int
    arrays: int

    @classmethod
    def now(cls):
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident = pages * os.sysconf("SC_PAGE_SIZE") // 1024
        return cls(resident, sys.getallocatedblocks(), len(jax.live_arrays()))


def matches(solo, sample):
    """Among a million tokens, rounding decides a few near ties. They are counted apart."""
    try:
        solo.check(sample)
    except AssertionError:
        ties = {
            "token ties": solo.is_near_tie,
            "filter ties": solo.is_filter_tie,
            "router ties": solo.is_router_tie,
        }
        for kind, is_tie in ties.items():
            if is_tie(sample):
                solo.seen[kind] += 1
                return True
        state = sample.updates[0].state
        print(f"Sample {state.sample} of {state.request} gave {state.tokens}")
        print(f"It had the versions {versions_of(sample)}, and admissions at {sample.admissions}")
        traceback.print_exc(file=sys.stdout)
        return False
    return True


def soak(name, requests, seed, scratch):
    """Returns the number of mismatches."""
    model = Model.save(CASES[name], partial(save_random, scratch / "random"), scratch)
    engines = [BusyEngine(model, speculation) for speculation in (None, model.case.speculation)]
    solo, mismatches = SoloEngine(model), 0
    with engines[0].llm, engines[1].llm, solo.llm:
        for number, first in enumerate(range(0, requests, ROUND)):
            busy, indices = engines[number % 2], range(first, min(first + ROUND, requests))
            samples = busy.run(f"{seed} {number}", indices)
            mismatches += sum(not matches(solo, sample) for sample in samples)
            del samples
            busy.assert_nothing_is_held()
            print(f"{name}: {indices.stop} requests, {Memory.now()}", flush=True)
        preemptions = sum(busy.llm.metrics().preemptions for busy in engines)
    print(f"{name}: {mismatches} mismatches, {preemptions} preemptions, {dict(solo.seen)}")
    return mismatches


def main():
    names = [name for name, case in CASES.items() if case.processes == 1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, required=True)
    parser.add_argument("--case", action="append", choices=names, help="by default, all of them")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    names, mismatches = options.case or names, 0
    each = -(-options.requests // len(names))
    for name in names:
        with tempfile.TemporaryDirectory() as scratch, engine_defaults({"shares_prefixes"}):
            mismatches += soak(name, each, options.seed, Path(scratch))
    return bool(mismatches)


if __name__ == "__main__":
    sys.exit(main())
