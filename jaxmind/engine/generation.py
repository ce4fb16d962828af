"""One completion in progress: takes samples as they arrive, and decides when to stop."""

import math
from collections import deque
from dataclasses import dataclass

from jaxmind.outputs import Completion, FinishReason
from jaxmind.runtime.runner import Recipe, Scored
from jaxmind.sampling.sampler import FAILED, Logprobs
from jaxmind.scheduling.sequence import Sequence
from jaxmind.text.detokenizer import Detokenizer
from jaxmind.text.stops import StopScanner
from jaxmind.text.tokenizer import Tokenizer

_NOT_FINITE = (
    "no token could be sampled: the logits are not finite, or every token is banned; "
    "if the dtype is float16, try bfloat16"
)


@dataclass(frozen=True)
class Stops:
    tokens: frozenset[int]
    strings: tuple[str, ...]
    min_tokens: int


class LogprobLog:
    """Each token's log-probability, alone and among the `top` likeliest."""

    def __init__(self, top: int) -> None:
        self.top = top
        self.chosen: list[float] = []
        self.alternatives: list[dict[int, float]] = []

    def extend(self, tokens: list[int], logprobs: Logprobs, first: int = 0) -> None:
        rows = slice(first, first + len(tokens))
        chosen = logprobs.chosen[rows].tolist()
        ids, values = (x[rows, : self.top].tolist() for x in logprobs[1:])
        self.chosen += chosen
        for i, token in enumerate(tokens):
            possible = {t: v for t, v in zip(ids[i], values[i], strict=True) if v > -math.inf}
            self.alternatives.append(possible | {token: chosen[i]})


class Generation:
    def __init__(
        self,
        seq: Sequence,
        recipe: Recipe,
        stops: Stops,
        tokenizer: Tokenizer | None,
        *,
        index: int,
        sample: int,
    ) -> None:
        self.seq, self.recipe, self.index, self.sample = seq, recipe, index, sample
        self.finish_reason: FinishReason | None = None
        self.prompt_logprobs = None if recipe.prompt_top is None else LogprobLog(recipe.prompt_top)
        # The loop posts here what a step has added, or, unless `streaming`, only the whole.
        self.mailbox: deque[tuple[Generation, Completion]] = deque()
        self.streaming = False

        self._logprobs = None if recipe.top is None else LogprobLog(recipe.top)
        self._stops, self._scanner = stops, StopScanner(stops.strings)
        self._detokenizer = Detokenizer(tokenizer.decode, seq.tokens) if tokenizer else None
        self._text: list[str] = []
        self._error: str | None = None
        self._decoded = self._posted = seq.prompt_len

    def accept(self, tokens: list[int], logprobs: Logprobs | None, row: int) -> None:
        """Take a step's samples, up to the first that ends the completion; drop the surplus."""
        try:
            before = len(self.seq.tokens)
            self._append(tokens)
            if self._logprobs and logprobs:
                self._logprobs.extend(
                    self.seq.tokens[before:], Logprobs(*(x[row] for x in logprobs))
                )
            if self.finish_reason or self.streaming:
                self._post()
        except Exception as error:  # A tokenizer that cannot decode must not stop the others.
            self.finish_reason, self._error, self._detokenizer = "error", repr(error), None
            self._post()

    def accept_scores(self, scored: Scored) -> None:
        """Take prompt logprobs, except those that a recomputation has repeated."""
        seq, end = self.seq, scored.start + scored.size
        if self.prompt_logprobs is None or seq.score_from is None or end <= seq.score_from:
            return
        tokens = seq.tokens[seq.score_from + 1 : end + 1]
        self.prompt_logprobs.extend(tokens, scored.logprobs, seq.score_from - scored.start)
        seq.score_from = end if end < seq.prompt_len - 1 else None

    def _append(self, tokens: list[int]) -> None:
        seq, stops = self.seq, self._stops
        for token in tokens:
            if token == FAILED:
                self.finish_reason, self._error = "error", _NOT_FINITE
                break
            seq.tokens.append(token)
            if token in stops.tokens:
                self._decode(len(seq.tokens) - 1)
                self._decoded += 1
                self.finish_reason = "stop"
                break
            if stops.strings:
                self._decode(len(seq.tokens))
                if self._scanner.stopped:
                    self.finish_reason = "stop"
                    break
        if not self.finish_reason and len(seq.tokens) == seq.max_len:
            self.finish_reason = "length"

    def _decode(self, end: int) -> None:
        if self._detokenizer and end > self._decoded:
            piece = self._detokenizer.push(self.seq.tokens[self._decoded : end])
            armed = end - self.seq.prompt_len > self._stops.min_tokens
            self._text.append(self._scanner.push(piece, armed=armed))
        self._decoded = end

    def _post(self) -> None:
        tokens = self.seq.tokens
        self._decode(len(tokens))
        if self.finish_reason and self._detokenizer and not self._scanner.stopped:
            self._text += [self._scanner.flush(), self._detokenizer.flush()]
        log = self._logprobs
        news = Completion(
            text="".join(self._text),
            token_ids=tokens[self._posted :],
            finish_reason=self.finish_reason,
            logprobs=log.chosen if log else None,
            top_logprobs=log.alternatives if log else None,
            error=self._error,
        )
        self._text, self._posted = [], len(tokens)
        self._logprobs = LogprobLog(log.top) if log else None
        self.mailbox.append((self, news))
