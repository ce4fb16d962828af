"""How busy the GPU is in a workload, and where its time goes halfway through, by kernel name.

Usage: python scripts/profile_gpu.py SHAPE KIND...   (as in 0.6b mixed single)
"""

import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import jax

from jaxmind import LLM, SamplingParams
from jaxmind.jobs.workloads import (
    TEMPERATURE,
    Workload,
    check_workloads,
    make_workload,
    plan_engines,
)

TRACED_STEPS = 4  # Tracing slows the host, and a whole run's trace takes minutes to write.


def submit(llm: LLM, workload: Workload) -> None:
    for prompt, length in zip(workload.prompts, workload.output_lens, strict=True):
        llm.add_request(prompt, SamplingParams(TEMPERATURE, length, **workload.sampling))


def report_busy_share(llm: LLM, workload: Workload) -> int:
    """Print the GPU's utilisation as nvidia-smi reports it. Returns the number of steps."""
    query = "nvidia-smi -i 0 --query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 20"
    with subprocess.Popen(query.split(), stdout=subprocess.PIPE, text=True) as monitor:
        assert monitor.stdout
        try:
            monitor.stdout.readline()
            submit(llm, workload)
            steps = 0
            while not llm.is_finished():
                llm.step()
                steps += 1
        finally:
            monitor.terminate()
        shares = [int(line) for line in monitor.stdout]
    print(f"Busy for {statistics.mean(shares):.1f}% of the time, in {len(shares)} samples")
    return steps


def report_kernels(llm: LLM, workload: Workload, first_step: int) -> None:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    submit(llm, workload)
    for _ in range(first_step):
        llm.step()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(TRACED_STEPS):
                llm.step()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.pb"))))
    lines = (line for plane in trace.planes if "GPU" in plane.name for line in plane.lines)
    events = sorted((e.start_ns, e.end_ns, e.name) for line in lines for e in line.events)

    spent: Counter[str] = Counter()
    busy_until = 0
    for begin, end, name in events:  # Kernels overlap, and no moment may count twice.
        spent[re.sub(r"[._]\d+$", "", name)[:48]] += max(0, end - max(begin, busy_until))
        busy_until = max(busy_until, end)
    for name, nanos in spent.most_common(16):
        print(f"{nanos / spent.total():6.1%}  {name}")
    while not llm.is_finished():
        llm.step()


if __name__ == "__main__":
    shape, *kinds = sys.argv[1:]
    names = [f"{kind}-{shape}" for kind in kinds]
    check_workloads(names, with_shape=True)
    plan = plan_engines(names, {})[0]
    assert plan.folder
    with LLM(plan.folder, **plan.settings) as llm:
        for workload in map(make_workload, kinds):
            steps = report_busy_share(llm, workload)
            report_kernels(llm, workload.shifted(1), steps // 2)
