"""Where the GPU's time goes in a workload: how busy it is, and its kernels, summed by name.

Usage: python scripts/profile_gpu.py SHAPE KIND...   (as in 0.6b mixed single)
"""

import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax

from jaxmind.jobs.doors import Door, open_llm
from jaxmind.jobs.workloads import Workload, make_workload
from jaxmind.shipped import CONFIGS


def profile(door: Door, workload: Workload) -> None:
    door.run(workload.rehearsal(whole=False))
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            start = time.perf_counter()
            door.run(workload)
            seconds = time.perf_counter() - start
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.pb"))))
    lines = (line for plane in trace.planes if "GPU" in plane.name for line in plane.lines)
    events = sorted((e.start_ns, e.end_ns, e.name) for line in lines for e in line.events)

    spent: Counter[str] = Counter()
    busy_until = 0
    for begin, end, name in events:  # Kernels overlap, and no moment may count twice.
        spent[re.sub(r"[._]\d+$", "", name)[:48]] += max(0, end - max(begin, busy_until))
        busy_until = max(busy_until, end)
    print(f"Busy for {spent.total() / 1e9 / seconds:.1%} of {seconds:.2f} s")
    for name, nanos in spent.most_common(16):
        print(f"{nanos / 1e6:9.1f} ms  {name}")


if __name__ == "__main__":
    shape, *kinds = sys.argv[1:]
    with open_llm(CONFIGS / "models" / shape, {"load_format": "dummy"}) as door:
        for kind in kinds:
            profile(door, make_workload(kind))
