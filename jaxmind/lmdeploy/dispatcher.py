"""Makes a generation of a session's turn, and a new history of its outcome."""

import secrets
import threading
from collections.abc import Callable
from functools import partial

import xxhash

from jaxmind.engine.client import EngineClient
from jaxmind.engine.input_processor import Extras, InputProcessor
from jaxmind.engine.request_state import News, RequestState
from jaxmind.lmdeploy.generation_config import GenerationConfig
from jaxmind.lmdeploy.histories import History, SessionParam, Sessions
from jaxmind.lmdeploy.inputs import check_length
from jaxmind.runtime.embeddings import EmbedSpan
from jaxmind.runtime.recipe import OutputKind


class Dispatcher:
    """Open requests refer to it, and so keep the engine alive."""

    def __init__(self, inputs: InputProcessor, client: EngineClient) -> None:
        self.inputs, self.client = inputs, client
        self.sessions = Sessions(
            lambda replica, session_kv: client.cores[replica].forget(session_kv)
        )
        self.started = threading.Event()

    def start(self) -> None:
        self.client.start()
        self.started.set()

    def prepare(
        self,
        ids: list[int],
        spans: tuple[EmbedSpan, ...],
        session: SessionParam | None,
        config: GenerationConfig,
        listener: Callable[[News], object],
    ) -> RequestState:
        """Claims the session, so the result must be submitted. Raises Refusal or ValueError."""
        history = self.sessions.claim(session) if session else History()
        seeds = config.random_seed, history.next_seed, secrets.randbits(64)
        seed = next(seed for seed in seeds if seed is not None)
        try:
            lasting = session is not None and not session.end_flag
            generation = self._generation(history, ids, spans, config, seed, lasting)
        except BaseException:
            if session:
                self.sessions.release(session.id)
            raise
        generation.replica = history.replica
        generation.listener = partial(self._hear, session, seed, listener)
        return generation

    def _generation(
        self,
        history: History,
        ids: list[int],
        spans: tuple[EmbedSpan, ...],
        config: GenerationConfig,
        seed: int,
        lasting: bool,
    ) -> RequestState:
        step, prompt = len(history.tokens), history.tokens + ids
        check_length(len(prompt), self.inputs)
        if not prompt:
            raise ValueError("the input is empty, and so is the history: give at least one token")
        wanted: dict[OutputKind, str | None] = {
            "logits": config.output_logits,
            "last_hidden_state": config.output_last_hidden_state,
        }
        firsts = {"all": step, "generation": len(prompt) - 1}
        extras = Extras(
            banned_ids=tuple(config.bad_token_ids or ()),
            spans=(*history.spans, *(EmbedSpan(step + start, rows) for start, rows in spans)),
            taps={tap: firsts[extent] for tap, extent in wanted.items() if extent},
            session_kv=history.session_kv,
            keeps_session_kv=lasting,
            decode=self._decoder(config),
            bans_special_stops=True,
            shows_stop=config.include_stop_str_in_output,
        )
        params = config.sampling_params(seed)
        [generation] = self.inputs.generations(prompt, params, 0, extras)
        if generation.error:
            raise ValueError(generation.error)
        return generation

    def _decoder(self, config: GenerationConfig) -> Callable[[list[int]], str] | None:
        """None for the engine's own, which skips special tokens."""
        if config.skip_special_tokens or (tokenizer := self.inputs.tokenizer) is None:
            return None
        return partial(tokenizer.decode_with_special, spaced=config.spaces_between_special_tokens)

    def _hear(
        self,
        session: SessionParam | None,
        seed: int,
        listener: Callable[[News], object],
        news: News,
    ) -> None:
        """The session is free again before anyone learns that its turn is over."""
        generation, added = news
        if session and added.finish_reason:
            seq, history = generation.seq, None
            if generation.scheduled_at is not None and added.finish_reason != "error":
                next_seed = xxhash.xxh3_64_intdigest(str(seed).encode())
                spans = generation.recipe.spans
                history = History(seq.tokens, spans, seq.session_kv, generation.replica, next_seed)
            self.sessions.release(session.id, history, end=session.end_flag)
        listener(news)
