"""An engine over several processes that only process 0 calls, as the commands need.

Of the calls that pause the engine, it supports `fingerprint`, and the updates from a path.
"""

import logging
import os
from collections.abc import Callable
from typing import Any

from jaxmind.api.llm import LLM
from jaxmind.engine.cluster.client import ClusterClient
from jaxmind.lora_request import LoRARequest

logger = logging.getLogger(__name__)


class LeadingLLM(LLM):
    """In process 0. Any thread may submit to it."""

    _client: ClusterClient

    def __init__(self, model: str, others_answer: Callable[[], bool], **settings: Any) -> None:
        super().__init__(model, **settings)
        self._others_answer = others_answer
        self._client.lead()

    @property
    def healthy(self) -> bool:
        return super().healthy and self._others_answer()

    def fingerprint(self) -> str:
        self._client.tell("fingerprint", {})
        return super().fingerprint()

    def update_weights(self, params: Any, **options: Any) -> int:
        self._client.tell("update_weights", {"params": os.fspath(params), **options})
        return super().update_weights(params, **options)

    def update_adapter(
        self, name: str | None, factors: Any, lora_config: Any = None
    ) -> LoRARequest | None:
        keywords = {"name": name, "factors": os.fspath(factors), "lora_config": lora_config}
        self._client.tell("update_adapter", keywords)
        return super().update_adapter(name, factors, lora_config)


class FollowingLLM(LLM):
    """In each other process."""

    _client: ClusterClient

    def follow(self) -> None:
        """Work for process 0 until it closes the engine."""
        calls: dict[str, Callable[..., object]] = {
            "fingerprint": self.fingerprint,
            "update_weights": self.update_weights,
            "update_adapter": self.update_adapter,
        }
        try:
            self._client.follow(lambda name, keywords: calls[name](**keywords))
        except ValueError as error:
            # Process 0 has had it too, or gets one from this close. It may start another engine.
            logger.info("Closing the engine, since %s", error)
        self.close()
