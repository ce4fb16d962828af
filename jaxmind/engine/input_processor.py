"""Checks requests, and turns each into a sequence for the scheduler and a state for its outputs.

All that can be wrong with a request shows here, in the caller's thread. It raises, except that a
bad grammar makes states that have already failed.
"""

import math
import secrets
from collections import abc
from itertools import count
from typing import Any

import numpy as np
import xxhash

from jaxmind.config import EngineConfig
from jaxmind.engine.adapters import Adapters
from jaxmind.engine.bad_words import tokenize_bad_words
from jaxmind.engine.logs import RowLog
from jaxmind.engine.reply_setup import ReplySetup
from jaxmind.engine.request_state import RequestState
from jaxmind.errors import GrammarError, RequestError
from jaxmind.inputs import TextPrompt, TokensPrompt, bare_prompt
from jaxmind.models.routed_experts import require_experts, row_shape
from jaxmind.models.spec import ModelSpec
from jaxmind.request import OutputKind, Request
from jaxmind.runtime.length_limit import LengthLimit
from jaxmind.sampling.constraints import Bias, Constraints
from jaxmind.sampling.translation import constraints_for, settings_for
from jaxmind.sampling_params import SamplingParams
from jaxmind.scheduling.sequence import RopeSwitch, Sequence
from jaxmind.text.replies.parser import ReplyParser
from jaxmind.text.thinking import Thought
from jaxmind.text.tokenizer import Tokenizer, require_tokenizer
from jaxmind.validation import as_array, brief, check_int

Prompt = str | abc.Sequence[int] | np.ndarray | TextPrompt | TokensPrompt

# Normalisation can shorten text: composing Hangul turns three characters into one.
_MAX_SHRINK = 4


class InputProcessor:
    def __init__(
        self,
        spec: ModelSpec,
        dtype: np.dtype,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
        limit: LengthLimit,
        config: EngineConfig,
        adapters: Adapters,
        suppressed_ids: abc.Iterable[int],
    ) -> None:
        self.adapters = adapters
        self._suppressed_ids = [token for token in suppressed_ids if 0 <= token < spec.vocab]
        self.spec, self.dtype, self.tokenizer = spec, dtype, tokenizer
        self.eos_ids, self.length_limit, self._config = eos_ids, limit, config
        self._replies = ReplySetup(tokenizer, spec.vocab, eos_ids)
        self.unseeded = count()  # Numbers the requests that take their seed from the engine's.

    def encode(
        self,
        prompts: abc.Sequence[Prompt],
        *,
        indexes: abc.Sequence[int] | None = None,
        add_special_tokens: bool = True,
        params: abc.Sequence[SamplingParams] | None = None,
    ) -> list[list[int]]:
        """Checked token ids for each prompt. If they are part of a longer list, errors name their
        `indexes` in it. `params` has one for each prompt, and may truncate it."""
        prompts = [bare_prompt(prompt) for prompt in prompts]
        kept = [self._kept_tokens(each) for each in params] if params else [None] * len(prompts)
        names = [f"prompt {index}" for index in indexes or range(len(prompts))]
        if indexes is None and len(prompts) == 1:
            names = ["the prompt"]
        texts = {i: prompt for i, prompt in enumerate(prompts) if isinstance(prompt, str)}
        encoded: dict[int, list[int]] = {}
        if texts:
            tokenizer = self.require_tokenizer("a text prompt")
            for i, text in texts.items():
                if kept[i]:
                    texts[i] = text[-self._max_characters :]
                elif not self.might_fit(text):
                    raise self._too_long(names[i], f"{len(text)} characters")
            ids = tokenizer.encode(list(texts.values()), add_special_tokens=add_special_tokens)
            encoded = dict(zip(texts, ids, strict=True))
            for i, whole in encoded.items():
                if (most := kept[i]) and len(whole) > most:  # As in transformers, a BOS stays.
                    lead = min(
                        most - 1, tokenizer.num_prepended_tokens if add_special_tokens else 0
                    )
                    encoded[i] = whole[:lead] + whole[lead - most :]
        return [
            self._checked(encoded.get(i, prompt), names[i], kept[i])
            for i, prompt in enumerate(prompts)
        ]

    def might_fit(self, text: str) -> bool:
        """False if the text is too long to be worth tokenizing."""
        return len(text) <= self._max_characters

    def token_ids(self, ids: object, name: str) -> list[int]:
        array = as_array(ids)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(f"{name} must be a flat list of integer token ids, not {brief(ids)}")
        self._check_ids(name, [int(array.min()), int(array.max())] if array.size else [])
        return array.tolist()

    def process(self, request: Request) -> list[RequestState]:
        """One for each of the `n` samples. The first alone reports on the prompt."""
        prompt, params = request.prompt, request.params
        self._check_hooks(params)
        stop_tokens = self._stop_tokens(params)
        tools, grammar = self._replies.tools_and_grammar(params)
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("allowed_token_ids", [max(params.allowed_token_ids or [0])])
        self._check_ids("bad_token_ids", request.banned_ids)
        constraints = self._constraints(request, stop_tokens, guided=grammar is not None)
        known_tokens = self.tokenizer.size if self.tokenizer else self.spec.vocab
        thought, error = self._replies.guided_thought(request, grammar, bool(tools)), None
        try:
            guides = [self._replies.guide(params, grammar, thought) for _ in range(params.n)]
        except GrammarError as fault:
            guides, error = [None] * params.n, fault.with_traceback(None)
        settings = settings_for(params, len(prompt), min(self.spec.vocab, known_tokens))._replace(
            constrained=constraints is not None, guided=guides[0] is not None
        )
        before_grammar = thought if grammar and isinstance(thought, Thought) else None
        new_readers = self._replies.readers(request, tools, before_grammar)

        room = max(1, self.length_limit.tokens - len(prompt))
        seed, states = self._seed(request), []
        first_stream = params.seed_stream + request.streams_used
        for sample, guide in enumerate(guides):
            key = xxhash.xxh3_64_digest(f"{seed} {first_stream + sample}".encode())
            high, low = np.frombuffer(key, "<i4").tolist()
            outputs = _wanted_outputs(request, sample)
            seq = Sequence(
                request,
                len(prompt) + min(room, params.max_tokens or room),
                stop_tokens=stop_tokens,
                adapter=request.adapter or self.adapters.default,
                rope_scale=self.spec.rope_scale(len(prompt)),
                rope_switch=self._rope_switch(len(prompt)),
                missing_outputs=outputs,
                settings=settings._replace(key_high=high, key_low=low),
                constraints=constraints,
                guide=guide,
            )
            if self._config.enable_return_routed_experts:
                self._add_experts_log(seq)
            logs: dict[OutputKind, RowLog] = {
                kind: self._row_log(kind, first)
                for kind, first in outputs.items()
                if kind != "logprobs"
            }
            # The prompt's length keeps the turns of a seeded conversation from sharing ids.
            transcript, reply = new_readers(f"{key.hex()} {len(prompt)}")
            layers = self._config.hidden_layers
            states.append(RequestState(seq, sample, transcript, logs, layers, reply))
            if error:
                states[-1].fail(error)
        return states

    @property
    def replies_have_headers(self) -> bool:
        return bool(self._replies.style and self._replies.style.has_headers)

    def reply_parser(self, request: Request, tools: Any) -> ReplyParser | None:
        return self._replies.parser(request, tools)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        return require_tokenizer(self.tokenizer, purpose)

    @property
    def _max_characters(self) -> int:
        longest = self.require_tokenizer("a text prompt").longest_token
        return self.length_limit.tokens * longest * _MAX_SHRINK

    def _kept_tokens(self, params: SamplingParams) -> int | None:
        """-1 leaves room for `max_tokens`, or for one token if no prompt could leave that."""
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens
        limit, wanted = self.length_limit.tokens, params.max_tokens or 1
        return limit - (wanted if wanted < limit else 1)

    def _seed(self, request: Request) -> str:
        """With equal noise, prompts that are alike would mostly get the same completion."""
        if (seed := request.params.seed) is None:
            if self._config.seed is None:
                return secrets.token_hex(8)
            return f"engine {self._config.seed} {next(self.unseeded)}"
        if not self._config.mix_prompt_into_seed:
            return str(seed)
        digest = xxhash.xxh3_64(np.asarray(request.prompt, "<i4").tobytes())
        for span in request.input_embeds:
            digest.update(np.asarray(span.rows).tobytes())
        return f"{seed} {digest.hexdigest()}"

    def _rope_switch(self, prompt_len: int) -> RopeSwitch | None:
        switch_len = self.spec.rope_switch_len
        if switch_len is None or prompt_len > switch_len:
            return None
        return RopeSwitch(switch_len + 1, self.spec.rope_scale(switch_len + 1))

    def _add_experts_log(self, seq: Sequence) -> None:
        request, first = seq.request, seq.request.params.routed_experts_prompt_start
        if request.params.return_routed_experts is False or request.context_len:
            return
        check_int("routed_experts_prompt_start", first, 0, len(request.prompt))
        seq.routed_experts = RowLog(np.empty((0, *row_shape(self.spec)), np.int16), first)
        if all(self.spec.cache_groups.windows):  # A hit would lack the pages behind the window.
            seq.max_cached = first

    def _check_hooks(self, params: SamplingParams) -> None:
        if params.return_routed_experts:
            require_experts(self.spec, "return_routed_experts")
        for asked, hook in (
            ("processor_args", "logits_processor"),
            ("hidden_states", "hidden_layers"),
            ("prompt_hidden_states", "hidden_layers"),
            ("return_routed_experts", "enable_return_routed_experts"),
            ("routed_experts_prompt_start", "enable_return_routed_experts"),
        ):
            if getattr(params, asked) and not getattr(self._config, hook):
                raise ValueError(f"{asked} needs an engine that was created with {hook}")

    def _checked(self, prompt: Any, name: str, kept: int | None) -> list[int]:
        is_list = isinstance(prompt, list | tuple | range) or getattr(prompt, "ndim", 0) == 1
        if not is_list:
            raise ValueError(
                f"{name} must be a string or a flat list of integer token ids, not {brief(prompt)}"
            )
        if not len(prompt):
            raise ValueError(f"{name} is empty: give at least one token")
        prompt = prompt[-kept:] if kept else prompt
        if len(prompt) >= self.length_limit.tokens:
            raise self._too_long(name, f"{len(prompt)} tokens")
        return self.token_ids(prompt, name)

    def _too_long(self, name: str, size: str) -> RequestError:
        tokens, reason, _, remedy = self.length_limit
        return RequestError(
            f"{name} has {size}, which leaves no room for output within "
            f"{tokens} tokens ({reason}): shorten it, or change {remedy}",
            "context_length_exceeded",
        )

    def _check_ids(self, where: str, ids: abc.Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.spec.vocab:
                raise ValueError(f"{where} has token id {token}: use 0 to {self.spec.vocab - 1}")

    def _row_log(self, kind: OutputKind, first: int) -> RowLog:
        layers = len(self._config.hidden_layers) if kind == "hidden_states" else 1
        width = self.spec.vocab if kind == "logits" else layers * self.spec.hidden
        return RowLog(np.empty((0, width), self.dtype), first)

    def _stop_tokens(self, params: SamplingParams) -> frozenset[int]:
        tokens = frozenset(params.stop_token_ids or ())
        self._check_ids("stop_token_ids", tokens)
        if params.stop:
            self.require_tokenizer("stop")
        return tokens if params.ignore_eos else tokens | self.eos_ids

    def _constraints(
        self, request: Request, stop_tokens: frozenset[int], *, guided: bool
    ) -> Constraints | None:
        params = request.params
        bans = [Bias(token, -math.inf) for token in (*request.banned_ids, *self._suppressed_ids)]
        if params.min_tokens:
            until = min(len(request.prompt) + params.min_tokens, self.length_limit.tokens)
            held = stop_tokens
            if request.bans_special_stops and params.stop:
                special = self._replies.special_tokens
                held |= {t for t, text in special.items() if text in params.stop}
            # A guide holds back the end itself, since only it knows when nothing else is left.
            if guided:
                held -= self.eos_ids
            bans += [Bias(token, -math.inf, until) for token in held]
        words: abc.Collection[tuple[int, ...]] = ()
        if params.bad_words:
            words = tokenize_bad_words(self.require_tokenizer("bad_words"), params.bad_words)
        processed = bool(self._config.logits_processor)
        return constraints_for(params, bans, words, self.spec.vocab, processed=processed)


def _wanted_outputs(request: Request, sample: int) -> dict[OutputKind, int]:
    """The first position of each."""
    params, wanted = request.params, dict(request.outputs)
    if params.prompt_hidden_states and sample == 0:
        wanted["hidden_states"] = 0
    elif params.hidden_states:
        wanted["hidden_states"] = len(request.prompt) - 1
    if params.prompt_logprobs is not None and sample == 0 and request.scored_positions:
        wanted["logprobs"] = request.scored_positions.start
    return wanted
