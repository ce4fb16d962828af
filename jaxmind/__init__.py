"""jaxmind: a fast LLM inference engine in JAX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxmind import _package as _package  # First, since it notes the time.
from jaxmind.inputs import TextPrompt, TokensPrompt
from jaxmind.lmdeploy.chat_template import ChatTemplateConfig
from jaxmind.lmdeploy.engine_config import QuantPolicy, TurbomindEngineConfig
from jaxmind.lmdeploy.generation_config import GenerationConfig
from jaxmind.lmdeploy.pytorch_config import PytorchEngineConfig
from jaxmind.lmdeploy.status import Status
from jaxmind.lora_request import LoRARequest
from jaxmind.outputs import Completion, Delta, Metrics, Output, ScheduleMetrics, Score
from jaxmind.sampling_params import SamplingParams
from jaxmind.structured_outputs import StructuredOutputsParams
from jaxmind.vllm_outputs import CompletionOutput, Logprob

if TYPE_CHECKING:
    from jaxmind.api.differentiable import TokenScores, token_logprobs
    from jaxmind.api.llm import LLM
    from jaxmind.lmdeploy.engine import Engine, ModelRequest
    from jaxmind.lmdeploy.histories import SessionParam
    from jaxmind.lmdeploy.pipeline import Pipeline, pipeline
    from jaxmind.lmdeploy.request import RequestOutput, State
    from jaxmind.lmdeploy.response import Response
    from jaxmind.lmdeploy.session import Session
    from jaxmind.sampling.processor import SequenceState

__all__ = [
    "LLM",
    "ChatTemplateConfig",
    "Completion",
    "CompletionOutput",
    "Delta",
    "Engine",
    "GenerationConfig",
    "LoRARequest",
    "Logprob",
    "Metrics",
    "ModelRequest",
    "Output",
    "Pipeline",
    "PytorchEngineConfig",
    "QuantPolicy",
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
    "StructuredOutputsParams",
    "TextPrompt",
    "TokenScores",
    "TokensPrompt",
    "TurbomindEngineConfig",
    "pipeline",
    "token_logprobs",
]
__version__ = "0.1.0"

# JAX takes seconds to import, and neither `jaxmind --help` nor the scheduler needs it.
_LAZY = {
    "LLM": "api.llm",
    "Engine": "lmdeploy.engine",
    "ModelRequest": "lmdeploy.engine",
    "Pipeline": "lmdeploy.pipeline",
    "pipeline": "lmdeploy.pipeline",
    "RequestOutput": "lmdeploy.request",
    "State": "lmdeploy.request",
    "Response": "lmdeploy.response",
    "Session": "lmdeploy.session",
    "SessionParam": "lmdeploy.histories",
    "SequenceState": "sampling.processor",
    "TokenScores": "api.differentiable",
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
