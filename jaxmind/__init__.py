"""jaxmind: a fast LLM inference engine in JAX."""

from typing import TYPE_CHECKING, Any

from jaxmind.outputs import Completion, Delta, Metrics, Output
from jaxmind.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

__all__ = ["LLM", "Completion", "Delta", "Metrics", "Output", "SamplingParams"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # JAX takes seconds to import, and neither `jaxmind --help` nor the scheduler needs it.
    if name == "LLM":
        from jaxmind.api.llm import LLM

        return LLM
    raise AttributeError(f"module 'jaxmind' has no attribute {name!r}")
