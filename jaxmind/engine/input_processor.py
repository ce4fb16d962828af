"""Checks prompts and their parameters, and turns them into generations.

All that can be wrong with a request shows here, before the scheduler has seen it. It raises,
except that a bad grammar makes generations that have already failed.
"""

import math
import secrets
import threading
from collections import abc
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial

import numpy as np
import xxhash

from jaxmind.config import EngineConfig
from jaxmind.engine.logs import RowLog
from jaxmind.engine.request_state import RequestState, Stops
from jaxmind.models.spec import ModelSpec
from jaxmind.response_format import read_response_format
from jaxmind.runtime.embeddings import EmbedSpan
from jaxmind.runtime.length_limit import LengthLimit
from jaxmind.runtime.recipe import OutputKind, Recipe
from jaxmind.sampling.constraints import FOREVER, Bias, Constraints
from jaxmind.sampling.translation import constraints_for, settings_for
from jaxmind.sampling_params import SamplingParams
from jaxmind.scheduling.sequence import Sequence, SessionKV
from jaxmind.text.grammar import GrammarCompiler
from jaxmind.text.guide import GrammarError, Guide
from jaxmind.text.thinking import OpenThought
from jaxmind.text.tokenizer import Tokenizer
from jaxmind.text.transcript import Transcript
from jaxmind.validation import PromptTooLong, as_array, brief

Prompt = str | abc.Sequence[int] | np.ndarray

# Normalisation can shorten text: composing Hangul turns three characters into one.
_MAX_SHRINK = 4


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What a request may ask for beyond SamplingParams."""

    banned_ids: tuple[int, ...] = ()
    spans: tuple[EmbedSpan, ...] = ()
    taps: abc.Mapping[OutputKind, int] = field(default_factory=dict)
    session_kv: SessionKV | None = None
    keeps_session_kv: bool = False
    context_len: int | None = None  # Leading tokens of the prompt that are not scored.
    last_target: tuple[int, ...] = ()
    decode: abc.Callable[[list[int]], str] | None = None  # In place of the tokenizer's.
    bans_special_stops: bool = False  # Short of min_tokens, where others are passed over.
    shows_stop: bool = False  # The caller puts the stop back into the text.
    first_stream: int = 0  # Of the seed's random streams, one of which goes to each sample.


_NO_EXTRAS = Extras()


class InputProcessor:
    def __init__(
        self,
        spec: ModelSpec,
        dtype: np.dtype,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
        limit: LengthLimit,
        config: EngineConfig,
    ) -> None:
        self.spec, self.dtype, self.tokenizer = spec, dtype, tokenizer
        self.eos_ids, self.length_limit, self._config = eos_ids, limit, config
        self._grammars: GrammarCompiler | None = None  # Takes a second to make.
        self._making_grammars = threading.Lock()

    def encode(
        self, prompts: abc.Sequence[Prompt], *, first: int = 0, add_special_tokens: bool = True
    ) -> list[list[int]]:
        """Checked token ids for each prompt. Errors count the prompts from `first`."""
        texts = {i: prompt for i, prompt in enumerate(prompts) if isinstance(prompt, str)}
        encoded: dict[int, list[int]] = {}
        if texts:
            tokenizer = self.require_tokenizer("a text prompt")
            for i, text in texts.items():
                if not self.might_fit(text):
                    raise self._too_long(first + i, f"{len(text)} characters")
            ids = tokenizer.encode(list(texts.values()), add_special_tokens=add_special_tokens)
            encoded = dict(zip(texts, ids, strict=True))
        return [
            self._checked(encoded.get(i, prompt), first + i) for i, prompt in enumerate(prompts)
        ]

    def might_fit(self, text: str) -> bool:
        """False if the text is too long to be worth tokenizing."""
        longest = self.require_tokenizer("a text prompt").longest_token
        return len(text) <= self.length_limit.tokens * longest * _MAX_SHRINK

    def token_ids(self, ids: object, name: str) -> list[int]:
        array = as_array(ids)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(f"{name} must be a flat list of integer token ids, not {brief(ids)}")
        self._check_ids(name, [int(array.min()), int(array.max())] if array.size else [])
        return array.tolist()

    def generations(
        self, prompt: list[int], params: SamplingParams, index: int, extras: Extras = _NO_EXTRAS
    ) -> list[RequestState]:
        """One for each of the `n` samples. The first alone reports on the prompt."""
        self._check_hooks(params)
        stops, grammar = self._stops(params, extras), read_response_format(params.response_format)
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("bad_token_ids", extras.banned_ids)
        constraints = self._constraints(params, stops, len(prompt), extras, bool(grammar))
        rope_scale, switch_len = self.spec.rope_scale, self.spec.rope_switch_len
        seed = self._seed(params, prompt, extras)
        spelt = self.tokenizer.size if self.tokenizer else self.spec.vocab
        settings = settings_for(params, len(prompt), min(self.spec.vocab, spelt))._replace(
            constrained=constraints is not None, guided=grammar is not None
        )
        guides: list[Guide | None] = [None] * params.n
        thought = error = None
        if grammar:
            compiler = self._grammar_compiler()
            thought = compiler.thought_before(grammar, prompt)
            least = math.inf if params.ignore_eos else params.min_tokens
            try:
                guides = [compiler.guide(grammar, least, thought) for _ in range(params.n)]
            except GrammarError as fault:
                error = str(fault)

        generations = []
        for sample, guide in enumerate(guides):
            key = xxhash.xxh3_64_digest(f"{seed} {extras.first_stream + sample}".encode())
            high, low = np.frombuffer(key, "<i4")
            taps, whole = dict(extras.taps), params.prompt_hidden_states and sample == 0
            if whole or params.hidden_states:
                taps["hidden_states"] = 0 if whole else len(prompt) - 1
            recipe = Recipe(
                settings._replace(key_high=int(high), key_low=int(low)),
                rope_scale(len(prompt)),
                constraints,
                params.logprobs,
                params.prompt_logprobs if sample == 0 else None,
                extras.spans,
                taps,
                extras.last_target,
            )
            generation = RequestState(
                self._sequence(prompt, params, recipe, extras),
                recipe,
                stops,
                self._transcript(prompt, params, extras, thought),
                guide,
                {tap: self._row_log(tap) for tap in taps},
            )
            generation.index, generation.sample, generation.error = index, sample, error
            generation.hidden_layers = tuple(self._config.hidden_layers)
            generation.reports_hidden = params.hidden_states
            generation.reports_prompt_hidden = whole
            if switch_len and len(prompt) <= switch_len:
                generation.pause_at(switch_len + 1, rope_scale(switch_len + 1))
            generations.append(generation)
        return generations

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{purpose} needs a tokenizer, and this model has none: use token ids")
        return self.tokenizer

    def _seed(self, params: SamplingParams, prompt: list[int], extras: Extras) -> str:
        """With equal noise, prompts that are alike would mostly get the same completion."""
        if params.seed is None:
            return secrets.token_hex(8)
        if not self._config.mix_prompt_into_seed:
            return str(params.seed)
        digest = xxhash.xxh3_64(np.asarray(prompt, "<i4").tobytes())
        for span in extras.spans:
            digest.update(np.asarray(span.rows).tobytes())
        return f"{params.seed} {digest.hexdigest()}"

    def _check_hooks(self, params: SamplingParams) -> None:
        for asked, hook in (
            ("processor_args", "logits_processor"),
            ("hidden_states", "hidden_layers"),
            ("prompt_hidden_states", "hidden_layers"),
        ):
            if getattr(params, asked) and not getattr(self._config, hook):
                raise ValueError(f"{asked} needs an engine that was created with {hook}")

    def _checked(self, prompt: object, index: int) -> list[int]:
        is_list = isinstance(prompt, list | tuple | range) or getattr(prompt, "ndim", 0) == 1
        if not is_list or not isinstance(prompt, abc.Sized):
            raise ValueError(
                f"prompt {index} must be a string or a flat list of integer token ids, "
                f"not {brief(prompt)}"
            )
        if not len(prompt):
            raise ValueError(f"prompt {index} is empty: give at least one token")
        if len(prompt) >= self.length_limit.tokens:
            raise self._too_long(index, f"{len(prompt)} tokens")
        return self.token_ids(prompt, f"prompt {index}")

    def _too_long(self, index: int, size: str) -> PromptTooLong:
        tokens, reason, _, remedy = self.length_limit
        return PromptTooLong(
            f"prompt {index} has {size}, which leaves no room for output within "
            f"{tokens} tokens ({reason}): shorten it, or change {remedy}"
        )

    def _check_ids(self, where: str, ids: abc.Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.spec.vocab:
                raise ValueError(f"{where} has token id {token}: use 0 to {self.spec.vocab - 1}")

    def _sequence(
        self, prompt: list[int], params: SamplingParams, recipe: Recipe, extras: Extras
    ) -> Sequence:
        room = max(1, self.length_limit.tokens - len(prompt))
        patched_until = extras.spans[-1].end if extras.spans else 0
        return Sequence(
            list(prompt),
            max_len=len(prompt) + min(room, params.max_tokens or room),
            salt=recipe.salt,
            plain_from=FOREVER if recipe.settings.guided else patched_until,
            shareable=not extras.spans,
            context_len=extras.context_len,
            session_kv=extras.session_kv,
            keeps_session_kv=extras.keeps_session_kv,
        )

    def _transcript(
        self, prompt: list[int], params: SamplingParams, extras: Extras, thought: OpenThought | None
    ) -> Transcript | None:
        if self.tokenizer is None:
            return None
        decode: abc.Callable[[list[int]], str] = self.tokenizer.decode
        if thought and thought.end_tag in self.tokenizer.special_ids:
            # Without the tag, nothing in the text would tell the answer from the thought.
            decode = partial(self._decode_showing, self.tokenizer, thought.end_tag)
        return Transcript(extras.decode or decode, prompt, params.stop or (), self._special_tokens)

    def _decode_showing(self, tokenizer: Tokenizer, tag: str, ids: list[int]) -> str:
        """Without special tokens, except for `tag`."""
        special = self._special_tokens
        return tokenizer.decode_with_special([i for i in ids if special.get(i, tag) == tag])

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        """The spelling of each special token that the model can draw."""
        ids = self.tokenizer.special_ids if self.tokenizer else {}
        return {token: text for text, token in ids.items() if token < self.spec.vocab}

    def _grammar_compiler(self) -> GrammarCompiler:
        with self._making_grammars:
            if self._grammars is None:
                tokenizer = self.require_tokenizer("response_format")
                self._grammars = GrammarCompiler(tokenizer, self.spec.vocab, self.eos_ids)
        return self._grammars

    def _row_log(self, tap: OutputKind) -> RowLog:
        layers = len(self._config.hidden_layers) if tap == "hidden_states" else 1
        width = self.spec.vocab if tap == "logits" else layers * self.spec.hidden
        return RowLog(np.empty((0, width), self.dtype))

    def _stops(self, params: SamplingParams, extras: Extras) -> Stops:
        tokens = frozenset(params.stop_token_ids or ())
        self._check_ids("stop_token_ids", tokens)
        if params.stop:
            self.require_tokenizer("stop")
        eos = frozenset() if params.ignore_eos else self.eos_ids
        return Stops(tokens | eos, params.min_tokens, extras.shows_stop)

    def _constraints(
        self, params: SamplingParams, stops: Stops, prompt_len: int, extras: Extras, guided: bool
    ) -> Constraints | None:
        bans = [Bias(token, -math.inf) for token in extras.banned_ids]
        if params.min_tokens:
            until = min(prompt_len + params.min_tokens, self.length_limit.tokens)
            held = stops.tokens
            if extras.bans_special_stops and params.stop:
                held |= {t for t, text in self._special_tokens.items() if text in params.stop}
            # A guide holds back the end itself, since only it knows when nothing else is left.
            if guided:
                held -= self.eos_ids
            bans += [Bias(token, -math.inf, until) for token in held]
        words: abc.Collection[tuple[int, ...]] = ()
        if params.bad_words:
            words = _spellings(self.require_tokenizer("bad_words"), tuple(params.bad_words))
        return constraints_for(params, bans, words, processed=bool(self._config.logits_processor))


@lru_cache(maxsize=16)
def _spellings(tokenizer: Tokenizer, words: tuple[str, ...]) -> list[tuple[int, ...]]:
    """Each word's tokens, with and without a leading space."""
    texts = [space + (word.lstrip(" ") or word) for word in words for space in ("", " ")]
    return sorted({tuple(ids) for ids in tokenizer.encode(texts, add_special_tokens=False) if ids})
