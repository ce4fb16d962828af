"""The routes. Every error in them is answered in OpenAI's format."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxmind.protocol import CHAT_URL, COMPLETIONS_URL, ApiError, tokenizing
from jaxmind.server.auth import RequireKey
from jaxmind.server.completions import CompletionsEndpoint
from jaxmind.server.metrics import CONTENT_TYPE
from jaxmind.server.service import Service, TokenizerRoute
from jaxmind.server.wire import CLIENT_LEFT, error_response, json_response, read_body
from jaxmind.validation import brief


def create_app(service: Service) -> FastAPI:
    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException, Exception), _handle_error)
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=handlers)
    if key := service.settings.api_key:
        app.add_middleware(RequireKey, key=key, exempt="/health")
    for url in (COMPLETIONS_URL, CHAT_URL):
        endpoint: Any = CompletionsEndpoint(service, url)
        app.add_route(url, endpoint, methods=["POST"])
    base = service.settings.served_model_name
    card = {
        "id": base,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jaxmind",
        "max_model_len": service.llm.max_model_len,
    }
    cards = {base: card} | {name: card | {"id": name, "parent": base} for name in service.adapters}

    async def ask_tokenizer(answer: TokenizerRoute, request: Request) -> Response:
        try:
            body = await read_body(request, service.settings.max_body_bytes)
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        return Response(await service.ask_tokenizer(answer, body), media_type="application/json")

    @app.post(tokenizing.TOKENIZE_URL)
    async def tokenize(request: Request) -> Response:
        return await ask_tokenizer(tokenizing.tokenize, request)

    @app.post(tokenizing.DETOKENIZE_URL)
    async def detokenize(request: Request) -> Response:
        return await ask_tokenizer(tokenizing.detokenize, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [*cards.values()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return json_response(cards[name])

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        # In a thread, because reading the engine's figures may wait for a step to end.
        return Response(await asyncio.to_thread(service.metrics.render), media_type=CONTENT_TYPE)

    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {brief(request.scope['path'])}"
        return error_response(ApiError(message, error.status_code), error.headers)
    return error_response(ApiError("the server has failed: its log has the cause", 500))
