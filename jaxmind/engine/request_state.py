"""One completion in progress: takes samples as they arrive, and decides when to stop."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jaxmind.engine.dead_ends import explain_dead_end
from jaxmind.engine.logs import LogprobLog, RowLog
from jaxmind.outputs import Completion, FinishReason, HiddenStates
from jaxmind.runtime.prompt_outputs import Scored, Tapped
from jaxmind.runtime.recipe import OutputKind, Recipe
from jaxmind.sampling.sampler import FAILED, Logprobs
from jaxmind.scheduling.sequence import Sequence
from jaxmind.text.guide import GrammarError, Guide
from jaxmind.text.transcript import Transcript
from jaxmind.validation import brief

News = tuple["RequestState", Completion]


@dataclass(frozen=True)
class Stops:
    tokens: frozenset[int]
    min_tokens: int
    are_shown: bool  # Whether the caller puts the stop back into the text.


class RequestState:
    # Hears what each step has added, or, unless `streaming`, only the whole. It runs inside the
    # loop, so it must be brief. Exactly one call, the last, brings a finish reason.
    listener: Callable[[News], object]
    streaming = False
    index = sample = 0
    replica: int | None = None  # Until the gateway has chosen one, a wish.
    hidden_layers: tuple[int, ...] = ()  # Side by side in the tap of hidden states.
    reports_hidden = reports_prompt_hidden = False

    def __init__(
        self,
        seq: Sequence,
        recipe: Recipe,
        stops: Stops,
        transcript: Transcript | None,
        guide: Guide | None,
        taps: dict[OutputKind, RowLog],
    ) -> None:
        self.seq, self.recipe, self.transcript = seq, recipe, transcript
        self.guide, self.taps = guide, taps
        self.max_len = seq.max_len  # The sequence's own is lower until `switch_rope`.
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.stop_token: int | None = None
        self.prompt_logprobs = None if recipe.prompt_top is None else LogprobLog(recipe.prompt_top)
        self.scheduled_at: float | None = None
        self.cached_tokens = 0

        self._logprobs = None if recipe.top is None else LogprobLog(recipe.top)
        self._stops, self._posted = stops, seq.prompt_len
        self._version, self._versions = 0, list[int]()  # The latter for tokens not yet posted.
        self._next_score = (seq.context_len or 1) - 1
        self._note_reports()
        # The only tokens that need a look, unless a grammar or a stop string needs them all.
        watchful = guide or (transcript and transcript.has_stops)
        self._notable = None if watchful else stops.tokens | {FAILED}

    def note_admission(self) -> None:
        if self.scheduled_at is None:
            self.scheduled_at, self.cached_tokens = time.time(), self.seq.num_cached_tokens

    def note_weights(self, version: int) -> None:
        """Tokens from here on are drawn with these."""
        self._versions, self._version = self._token_versions(), version

    def pause_at(self, length: int, rope_scale: float) -> None:
        """Have the scheduler stop where the sequence outgrows its RoPE, for this one."""
        self.seq.max_len, self._later_rope_scale = min(length, self.max_len), rope_scale

    def switch_rope(self) -> None:
        """After the pause, and outside the scheduler, since all KV is of no further use."""
        self.recipe = replace(self.recipe, rope_scale=self._later_rope_scale)
        self.seq.max_len = self.max_len
        self.seq.resalt(self.recipe.salt)

    def prompt_hidden_states(self) -> HiddenStates | None:
        return self._hidden_states(0, self.seq.prompt_len) if self.reports_prompt_hidden else None

    def accept(self, tokens: list[int], logprobs: Logprobs | None, row: int) -> Completion | None:
        """Take a step's samples, up to the first that ends the completion; drop the surplus.
        Returns what the listener should hear."""
        before = len(self.seq.tokens)
        try:
            self._append(tokens)
        except Exception as error:  # One request's grammar or text must not stop the others.
            self._fail(error)
        if self._logprobs and logprobs:
            self._logprobs.extend(self.seq.tokens[before:], Logprobs(*(x[row] for x in logprobs)))
        return self._news() if self.finish_reason or self.streaming else None

    def end(self, reason: FinishReason, error: str | None = None) -> Completion:
        """Finish from outside, with what there is so far."""
        self.finish_reason, self.error = reason, error
        return self._news()

    def tell(self, added: Completion) -> None:
        listener = self.listener
        if added.finish_reason:
            del self.listener  # It often refers back to us, and logits should not wait for the GC.
        listener((self, added))

    def accept_scores(self, scored: Scored) -> None:
        """Take prompt logprobs, except those that a recomputation has repeated."""
        start, end = self._next_score, scored.start + scored.size
        if self.prompt_logprobs is not None and start < end:
            tokens = self.recipe.scored_tokens(self.seq, start, end)
            self.prompt_logprobs.extend(tokens, scored.logprobs, start - scored.start)
            self._next_score = end
            self._note_reports()

    def accept_rows(self, tapped: Tapped) -> None:
        """Likewise for logits and hidden states."""
        _, start, tap, rows = tapped
        log = self.taps[tap]
        log.extend(rows[self.recipe.taps[tap] + len(log.rows) - start :])
        self._note_reports()

    def _note_reports(self) -> None:
        """Tell the scheduler the first position whose outputs are still missing."""
        seq, recipe, score = self.seq, self.recipe, self._next_score
        wanted = [recipe.taps[tap] + len(log.rows) for tap, log in self.taps.items()]
        if self.prompt_logprobs is not None and recipe.scored_tokens(seq, score, score + 1):
            wanted.append(score)
        seq.report_from = min(wanted, default=None)

    def _token_versions(self) -> list[int]:
        fresh = len(self.seq.tokens) - self._posted - len(self._versions)
        return self._versions + [self._version] * fresh

    def _hidden_states(self, start: int, end: int) -> HiddenStates:
        first = self.recipe.taps["hidden_states"]
        rows = self.taps["hidden_states"].rows[start - first : end - first]
        return dict(zip(self.hidden_layers, np.hsplit(rows, len(self.hidden_layers)), strict=True))

    def _append(self, tokens: list[int]) -> None:
        if self._notable is not None and self._notable.isdisjoint(tokens):
            self.seq.tokens += tokens
        else:
            self._append_singly(tokens)
        if len(self.seq.tokens) == self.max_len:
            self.finish_reason = self.finish_reason or "length"

    def _append_singly(self, tokens: list[int]) -> None:
        seq, transcript = self.seq, self.transcript
        for token in tokens:
            if token == FAILED:
                if self.guide:
                    self.guide.check()
                self.error = explain_dead_end(seq, self.recipe, self.guide)
                self.finish_reason = "error"
                return
            complete = self.guide and self.guide.advance(token)
            seq.tokens.append(token)
            if token in self._stops.tokens:
                self.stop_token = token
                if transcript:
                    transcript.push_stop_token(token)
            elif transcript and transcript.has_stops:
                armed = len(seq.tokens) - seq.prompt_len > self._stops.min_tokens
                transcript.push([token], armed=armed)
            if complete or self.stop_token is not None or (transcript and transcript.stop):
                self.error = self._grammar_fault(self.guide) if self.guide else None
                self.finish_reason = "error" if self.error else "stop"
                return

    def _grammar_fault(self, guide: Guide) -> str | None:
        """Why the output, which has just stopped, is not what its grammar promises."""
        transcript, shown = self.transcript, self._stops.are_shown
        drawn = len(self.seq.tokens) - self.seq.prompt_len
        if transcript and transcript.stop:
            stop = f"the stop {brief(transcript.stop)}"
            overhang = transcript.overhang + (transcript.stop if shown else "")
            is_whole = guide.is_whole(transcript.cleared, overhang)
        else:
            stop = f"the stop token {self.stop_token}"
            is_whole = self.stop_token is None or self.stop_token in guide.eos_ids
            is_whole = is_whole or guide.is_whole(drawn if shown else drawn - 1, "")
        if not is_whole:
            return (
                f"response_format is not satisfied: {stop} cut the output short; remove that stop"
            )
        if fault := guide.schema_fault():
            return f"response_format is not satisfied by the finished value: {fault}"
        return None

    def _fail(self, error: Exception) -> None:
        self.finish_reason, self.transcript = "error", None
        self.error = str(error) if isinstance(error, GrammarError) else repr(error)

    def _text(self) -> str:
        if not (transcript := self.transcript):
            return ""
        start, end = self.seq.prompt_len + transcript.pushed, len(self.seq.tokens)
        if unread := self.seq.tokens[start : end - (self.stop_token is not None)]:
            transcript.push(unread)
        if self.finish_reason:
            transcript.close()
        return transcript.take()

    def _news(self) -> Completion:
        try:
            text = self._text()
        except Exception as error:
            text = ""
            self._fail(error)
        log, tokens = self._logprobs, self.seq.tokens[self._posted :]
        versions, drawn_at = self._token_versions(), (self._posted - 1, len(self.seq.tokens) - 1)
        self._posted, self._versions = self._posted + len(tokens), []
        self._logprobs = LogprobLog(log.top) if log else None
        return Completion(
            text=text,
            token_ids=tokens,
            finish_reason=self.finish_reason,
            logprobs=log.chosen if log else None,
            top_logprobs=log.alternatives if log else None,
            error=self.error,
            weight_version=versions[-1] if versions else self._version,
            token_versions=versions,
            hidden_states=self._hidden_states(*drawn_at) if self.reports_hidden else None,
        )
