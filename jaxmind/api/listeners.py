"""Passes a background request's deltas to its listener, on a thread where it can harm no other."""

import logging
from collections.abc import Callable
from functools import partial

from jaxmind.api.results import delta_of
from jaxmind.engine.callbacks import Callbacks
from jaxmind.engine.client import EngineClient
from jaxmind.engine.request_state import RequestState, RequestUpdate
from jaxmind.outputs import Delta

logger = logging.getLogger(__name__)


class Listening:
    def __init__(
        self,
        client: EngineClient,
        callbacks: Callbacks,
        states: list[RequestState],
        listener: Callable[[Delta], object],
    ) -> None:
        self._client, self._callbacks, self._states = client, callbacks, states
        self._listener, self._has_raised = listener, False

    def receive(self, update: RequestUpdate) -> None:
        self._callbacks.run(partial(self._notify, update))

    def cancel(self) -> None:
        self._client.cancel(self._states)

    def _notify(self, update: RequestUpdate) -> None:
        if self._has_raised:
            return
        try:
            self._listener(delta_of(update))
        except BaseException:
            logger.exception("A listener raised, so its request is cancelled")
            self._has_raised = True
            self.cancel()
