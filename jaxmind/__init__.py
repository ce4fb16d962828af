"""jaxmind: a fast LLM inference engine in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxmind import shipped as shipped  # First, since it notes the time.
from jaxmind.api.turbomind.chat_template import ChatTemplateConfig
from jaxmind.api.turbomind.engine_config import TurbomindEngineConfig
from jaxmind.api.turbomind.generation_config import GenerationConfig
from jaxmind.api.turbomind.status import Status
from jaxmind.outputs import Completion, Delta, Metrics, Output, ScheduleMetrics, Score
from jaxmind.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxmind.api.differentiable import token_logprobs
    from jaxmind.api.llm import LLM
    from jaxmind.api.turbomind.engine import Engine, ModelRequest
    from jaxmind.api.turbomind.histories import SessionParam
    from jaxmind.api.turbomind.pipeline import Pipeline, pipeline
    from jaxmind.api.turbomind.request import RequestOutput, State
    from jaxmind.api.turbomind.response import Response
    from jaxmind.api.turbomind.session import Session
    from jaxmind.sampling.processor import SequenceState

__all__ = [
    "LLM",
    "ChatTemplateConfig",
    "Completion",
    "Delta",
    "Engine",
    "GenerationConfig",
    "Metrics",
    "ModelRequest",
    "Output",
    "Pipeline",
    "RequestOutput",
    "Response",
    "SamplingParams",
    "ScheduleMetrics",
    "Score",
    "SequenceState",
    "Session",
    "SessionParam",
    "State",
    "Status",
    "TurbomindEngineConfig",
    "pipeline",
    "token_logprobs",
]
__version__ = "0.1.0"

# JAX takes seconds to import, and neither `jaxmind --help` nor the scheduler needs it.
_LAZY = {
    "LLM": "api.llm",
    "Engine": "api.turbomind.engine",
    "ModelRequest": "api.turbomind.engine",
    "Pipeline": "api.turbomind.pipeline",
    "pipeline": "api.turbomind.pipeline",
    "RequestOutput": "api.turbomind.request",
    "State": "api.turbomind.request",
    "Response": "api.turbomind.response",
    "Session": "api.turbomind.session",
    "SessionParam": "api.turbomind.histories",
    "SequenceState": "sampling.processor",
    "token_logprobs": "api.differentiable",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxmind' has no attribute {name!r}")
    try:
        module = import_module(f"jaxmind.{_LAZY[name]}")
    except AttributeError as error:  # Python would take it to mean that `name` does not exist.
        raise ImportError(f"jaxmind's dependencies do not fit each other: {error}") from error
    return getattr(module, name)
