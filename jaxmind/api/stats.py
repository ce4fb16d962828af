"""The line that `disable_log_stats=False` logs after each call."""

import logging
from collections.abc import Sequence

from jaxmind.outputs import Metrics, Output

logger = logging.getLogger("jaxmind.stats")


def log_stats(outputs: Sequence[Output], seconds: float, metrics: Metrics) -> None:
    # The caller has asked for this line, and Python's defaults show nothing below a warning.
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())
    prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    generated = sum(len(sample.token_ids) for output in outputs for sample in output.samples)
    logger.info(
        "%d prompts in %.2f s: %d prompt tokens (%d cached), %d generated (%.1f tokens/s), "
        "%d preemptions so far",
        len(outputs),
        seconds,
        prompt_tokens,
        sum(output.num_cached_tokens for output in outputs),
        generated,
        generated / seconds,
        metrics.preemptions,
    )
