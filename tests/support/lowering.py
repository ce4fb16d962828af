"""Watches which process lowers an engine's programs."""

import re
from multiprocessing.connection import wait
from types import SimpleNamespace

from jax._src.interpreters import mlir
from jaxlib.mlir import ir

from jaxmind.runtime.lowering_pool import LoweringPool
from jaxmind.runtime.programs import Programs

_KERNEL = re.compile(r'kernel_hash = "(?:[^"\\]|\\.)*", module = ("(?:[^"\\]|\\.)*")')
_DUMP_NAME = re.compile(r'mosaic_gpu.dump_basename = "\w*"')


def program_text(lowered):
    """With its Mosaic GPU kernels written out, less the serial number that a process gives each
    to name its dumps. That number is also in the kernel's hash."""

    def written_out(match):
        from jax.experimental.mosaic.gpu import dialect

        with mlir.make_ir_context() as context:
            context.allow_unregistered_dialects = True
            dialect.register_dialect(context)
            payload = ir.StringAttr(ir.Attribute.parse(match[1])).value_bytes
            return _DUMP_NAME.sub("", str(ir.Module.parse(payload)))

    return _KERNEL.sub(written_out, lowered.as_text())


def watch_lowering(monkeypatch, *, patient):
    """Records the keys that this process lowers, those that workers do, and the workers'
    processes. A `patient` engine waits for its workers to come up before it lowers anything."""
    seen = SimpleNamespace(here=[], by_workers={}, processes=[])
    start, lower_all = LoweringPool._start, Programs.lower_all
    own_lower, lowered_here = Programs.lower, []

    def watched_start(pool, placement):
        start(pool, placement)
        seen.processes.append(pool._workers[pool._starting[-1]].process)
        if patient:
            wait(pool._starting[-1:])

    def lower(programs, *arguments):  # A bound method is pickled by this name.
        lowered_here.append(own_lower(programs, *arguments))
        return lowered_here[-1]

    def watched_lower_all(programs, keys, workers):
        for key, lowered in lower_all(programs, keys, workers):
            if any(lowered is each for each in lowered_here):
                seen.here.append(key)
            else:
                seen.by_workers[key] = lowered
            yield key, lowered

    monkeypatch.setattr(LoweringPool, "_start", watched_start)
    monkeypatch.setattr(Programs, "lower", lower)
    monkeypatch.setattr(Programs, "lower_all", watched_lower_all)
    return seen
