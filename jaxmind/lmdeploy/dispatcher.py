"""Makes a request of a session's turn, and a new history of its outcome."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import xxhash

from jaxmind.engine.client import EngineClient
from jaxmind.engine.input_processor import InputProcessor
from jaxmind.engine.request_state import RequestState
from jaxmind.lmdeploy.generation_config import GenerationConfig
from jaxmind.lmdeploy.histories import History, SessionParam, Sessions
from jaxmind.lmdeploy.inputs import check_length
from jaxmind.request import Adapter, EmbedSpan, OutputKind, Request
from jaxmind.sampling_params import SamplingParams


@dataclass(frozen=True)
class TurnInput:
    ids: list[int]  # What the session's history does not have yet.
    embeds: tuple[EmbedSpan, ...]  # Placed among `ids`.
    session: SessionParam | None
    config: GenerationConfig
    streaming: bool
    index: int = 0
    adapter: Adapter | None = None


class Dispatcher:
    """Open requests refer to it, and so keep the engine alive."""

    def __init__(self, inputs: InputProcessor, client: EngineClient, logprobs_mode: str) -> None:
        self.inputs, self.client, self._logprobs_mode = inputs, client, logprobs_mode
        self.sessions = Sessions(client.forget)
        self.started = threading.Event()
        self._claims: dict[RequestState, SessionParam] = {}

    def start(self) -> None:
        self.client.start()
        self.started.set()

    def begin_turn(self, turn: TurnInput) -> RequestState:
        """Claims the session, so the result must be submitted, and `end_turn` must follow."""
        session = turn.session
        history = self.sessions.claim(session) if session else History()
        try:
            [state] = self.inputs.process(self._request(turn, history))
            if state.error:
                raise state.error
        except BaseException:
            if session:
                self.sessions.release(session.id)
            raise
        if session:
            self._claims[state] = session
        return state

    def end_turn(self, state: RequestState) -> None:
        """Free the session. This must come before anyone learns that the turn is over."""
        if (session := self._claims.pop(state, None)) is None:
            return
        request, session_kv, history = state.request, state.seq.session_kv, None
        if state.seq.scheduled_at is not None and state.finish_reason != "error":
            tokens = request.prompt + state.tokens
            # The engine may have gone on for a step or two after a stop string.
            session_kv = session_kv and session_kv.truncated(len(tokens))
            next_seed = _next_seed(request.params)
            history = History(tokens, request.input_embeds, session_kv, state.replica, next_seed)
        elif session_kv and session_kv is not request.session_kv and state.replica is not None:
            self.client.forget(state.replica, session_kv)
        self.sessions.release(session.id, history, end=session.end_flag)

    def _request(self, turn: TurnInput, history: History) -> Request:
        config, known, prompt = turn.config, len(history.tokens), history.tokens + turn.ids
        check_length(len(prompt), self.inputs)
        if not prompt:
            raise ValueError("the input is empty, and so is the history: give at least one token")
        if config.scores_prompt:
            _check_scoring(turn)
        seeds = config.random_seed, history.next_seed, secrets.randbits(64)
        seed = next(seed for seed in seeds if seed is not None)
        extents: dict[OutputKind, str | None] = {
            "logits": config.output_logits,
            "last_hidden_state": config.output_last_hidden_state,
        }
        first_positions = {"all": known, "generation": len(prompt) - 1}
        new_embeds = (EmbedSpan(known + start, rows) for start, rows in turn.embeds)
        return Request(
            prompt,
            config.sampling_params(seed, self._logprobs_mode),
            turn.index,
            streaming=turn.streaming,
            replica=history.replica,
            adapter=turn.adapter,
            banned_ids=tuple(config.bad_token_ids or ()),
            input_embeds=(*history.spans, *new_embeds),
            outputs={kind: first_positions[extent] for kind, extent in extents.items() if extent},
            context_len=config.logprob_start_len + 1 if config.scores_prompt else None,
            session_kv=history.session_kv,
            keeps_session_kv=turn.session is not None and not turn.session.end_flag,
            decode=self._decoder(config),
            bans_special_stops=True,
            shows_stop=config.include_stop_str_in_output,
        )

    def _decoder(self, config: GenerationConfig) -> Callable[[list[int]], str] | None:
        """None for the engine's own, which skips special tokens."""
        if config.skip_special_tokens or (tokenizer := self.inputs.tokenizer) is None:
            return None
        return partial(tokenizer.decode_with_special, spaced=config.spaces_between_special_tokens)


def _next_seed(params: SamplingParams) -> int:
    """Sessions that began on different streams of one seed go on with different seeds."""
    stream = f" {params.seed_stream}" if params.seed_stream else ""
    return xxhash.xxh3_64_intdigest(f"{params.seed}{stream}".encode())


def _check_scoring(turn: TurnInput) -> None:
    config = turn.config
    if turn.session:
        raise ValueError("logprob_start_len is not for a chat's turn: call the pipeline itself")
    if config.max_new_tokens != 0:
        raise ValueError("logprob_start_len needs max_new_tokens=0")
    if config.logprob_start_len >= len(turn.ids):
        raise ValueError(
            f"logprob_start_len={config.logprob_start_len} is past the prompt: "
            f"use 0 to {len(turn.ids) - 1}"
        )
