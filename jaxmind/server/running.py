"""Runs the app under uvicorn until a signal, and then gives open requests time to finish."""

import asyncio
import logging
import signal
import socket
from typing import TYPE_CHECKING

import uvicorn

from jaxmind.server.app import create_app
from jaxmind.server.listening import url_of
from jaxmind.server.service import Service
from jaxmind.server.settings import ServerSettings

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

logger = logging.getLogger(__name__)

_LAST_ERROR_SECONDS = 2  # Time to send the 503 of a request that the shutdown has ended.
# Longer than clients and proxies keep an idle connection, or they would reuse one as it closes.
_KEEP_ALIVE_SECONDS = 75


def serve_until_signal(llm: "LLM", settings: ServerSettings, listener: socket.socket) -> None:
    server = Server(llm, settings)
    # Once it has drained, uvicorn raises the signal again, which would kill us before we close.
    previous_handler = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


class Server(uvicorn.Server):
    def __init__(self, llm: "LLM", settings: ServerSettings) -> None:
        self.service = Service(llm, settings)
        config = uvicorn.Config(
            create_app(self.service),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            name = self.service.settings.served_model_name
            logger.info("Serving %s at %s/v1", name, url_of(listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service, timeout = self.service, self.service.settings.shutdown_timeout
        logger.info("Stopping: open requests have %g s to finish", timeout)
        later = asyncio.get_running_loop().call_later
        later(timeout, service.fail_open_requests)
        later(timeout + _LAST_ERROR_SECONDS, self._abort_connections)
        await super().shutdown(sockets)
        self._abort_connections()  # A second Ctrl-C ends the wait early.
        await asyncio.gather(*self.server_state.tasks)
        await asyncio.to_thread(service.close)

    def _abort_connections(self) -> None:
        """Drop clients that neither send nor read. uvicorn's timeout would log a traceback each."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
