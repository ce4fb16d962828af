"""What devices exchange in a program, read after XLA has partitioned it."""

import re
from collections import Counter
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxmind.checkpoint.dummy import declared_decoder
from jaxmind.config import EngineConfig
from jaxmind.layers.sharding import TP, Placement
from jaxmind.runtime.engine_limits import engine_limits
from jaxmind.runtime.programs import Programs

_KINDS = r"all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
_INSTRUCTION = re.compile(rf" = (.*?) ({_KINDS})(?:-done)?\((.*)")


class Collective(NamedTuple):
    kind: str
    elements: int  # Of its result on one device.
    is_conditional: bool = False


def collectives(compiled):
    """How often each occurs. One that XLA has merged from several counts as those."""
    return Counter(
        Collective(kind, int(np.prod([int(n) for n in shape.split(",") if n])), "/cond/" in rest)
        for results, kind, rest in _INSTRUCTION.findall(compiled.as_text())
        for shape in re.findall(r"\[([\d,]*)\]", results)
    )


class _OnGpus(Placement):
    platform = "gpu"


def abstract_programs(spec, devices, backend="xla", *, expert_parallel=False, **settings):
    """A model and its programs, without any weights. Any backend but XLA is for GPUs."""
    kind, dtype = (Placement, "float32") if backend == "xla" else (_OnGpus, "bfloat16")
    mesh = Mesh(np.array(devices), (TP,))
    model = declared_decoder(spec, kind(mesh, jnp.dtype(dtype), backend, 0, expert_parallel))
    config = EngineConfig(decode_burst=2, **settings)
    return model, Programs(model, config, engine_limits(model, config, 4), config.max_model_len)
