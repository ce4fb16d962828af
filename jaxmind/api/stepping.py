"""The requests of `LLM.add_request`, which advance only when their caller steps the engine."""

import logging

from jaxmind.api.results import raise_engine_error
from jaxmind.engine.client import EngineClient
from jaxmind.engine.collector import Collector
from jaxmind.engine.request_state import RequestState
from jaxmind.interrupts import uninterrupted

logger = logging.getLogger(__name__)


class Stepper:
    def __init__(self, client: EngineClient) -> None:
        self._client, self._collector = client, Collector(client)
        self._unreported: list[tuple[int, list[int]]] = []  # Outlasts a step that raises.

    @property
    def is_finished(self) -> bool:
        return not (self._collector.unfinished or self._unreported)

    def add(self, states: list[RequestState]) -> None:
        with uninterrupted():  # Or `is_finished` might wait for a request that never ran.
            self._collector.submit([states], background=False)

    def step(self) -> tuple[list[tuple[int, list[int]]], int]:
        stats = self._client.step()
        with uninterrupted():
            for update in self._collector.ready():
                raise_engine_error(update)
                request_id = update.state.request.index
                if update.error:
                    logger.error("Request %d failed: %s", request_id, update.error)
                self._unreported.append((request_id, update.token_ids))
        finished, self._unreported = self._unreported, []
        return finished, stats.num_computed if stats.has_prefill else -stats.num_sampled

    def cancel(self) -> None:
        self._collector.cancel()
