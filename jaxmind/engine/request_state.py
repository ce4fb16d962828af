"""One sample of a request, on its way out: its tokens, text and optional outputs so far.

Once it is queued, only the output thread changes what a state has gathered.
Other threads read the updates that it makes.
"""

from collections import abc
from typing import NamedTuple, Protocol

import numpy as np

from jaxmind.engine.dead_ends import explain_dead_end
from jaxmind.engine.logs import LogprobLog, RowLog, pack_logprobs
from jaxmind.errors import GrammarError, RequestError
from jaxmind.outputs import FinishReason
from jaxmind.request import OutputKind
from jaxmind.sampling.logprobs import Logprobs
from jaxmind.scheduling.sequence import Sequence
from jaxmind.scheduling.step import Finish, OutputRange
from jaxmind.text.guide import Guide
from jaxmind.text.replies.parser import ReplyParser
from jaxmind.text.transcript import Transcript
from jaxmind.validation import brief


class RequestUpdate(NamedTuple):
    """What a sample has gained since its previous update. Only the last has a finish reason."""

    state: "RequestState"
    start: int  # The output tokens that came before these.
    token_ids: list[int]
    token_versions: list[int]
    weight_version: int
    text: str
    marked_text: str  # The same for the parser of replies, with the tags that `text` hides.
    num_visible: int  # Output tokens so far that are sure to have no part in a stop.
    logprobs: LogprobLog | None
    finish_reason: FinishReason | None
    error: RequestError | None


class Receiver(Protocol):
    def receive(self, update: RequestUpdate) -> None:
        """Runs on the output thread, so it must not wait, or run a user's code."""


class RequestState:
    def __init__(
        self,
        seq: Sequence,
        sample: int,
        transcript: Transcript | None,
        row_logs: dict[OutputKind, RowLog],
        hidden_layers: abc.Sequence[int],
        reply: ReplyParser | None,
    ) -> None:
        self.seq = seq  # The engine thread's, until the sample has finished.
        self.request, self.sample, self.transcript = seq.request, sample, transcript
        self.row_logs, self.hidden_layers = row_logs, hidden_layers
        self.reply = reply  # Only the thread that reads the updates runs it.
        self.receiver: Receiver | None = None
        self.replica: int | None = None  # Known once it has been submitted.
        self.is_queued = self.is_cancelled = False  # The client sets these.
        self.tokens: list[int] = []  # The output.
        self.stop_token: int | None = None
        self.finish_reason: FinishReason | None = None
        self.error: RequestError | None = None

        params = self.request.params
        prompt_top = params.prompt_logprobs if sample == 0 else None
        self.prompt_logprobs = None if prompt_top is None else LogprobLog(prompt_top)
        self._logprobs = None if params.logprobs is None else LogprobLog(params.logprobs)
        self._has_stop_strings = bool(transcript and transcript.has_stops)
        self._num_reported = 0
        self._versions: list[int] = []  # Of the tokens not reported yet.

    @property
    def stop_reason(self) -> str | int | None:
        """The request's own stop that has ended it, if one has."""
        if self.transcript and self.transcript.stop:
            return self.transcript.stop
        is_own = self.stop_token in (self.request.params.stop_token_ids or ())
        return self.stop_token if is_own else None

    def append(self, tokens: list[int], logprobs: np.ndarray | None, version: int) -> None:
        """Take a step's samples. If they complete a stop string, the rest are surplus."""
        before = len(self.tokens)
        if self._has_stop_strings:
            self._append_until_stop_string(tokens)
        else:
            self.tokens += tokens
        count = len(self.tokens) - before
        self._versions += [version] * count
        if self._logprobs is not None and logprobs is not None:
            self._logprobs.extend(logprobs[:count])
        if count and self.tokens[-1] in self.seq.stop_tokens:
            self.stop_token = self.tokens[-1]

    def append_prompt_output(self, part: OutputRange, values: Logprobs | np.ndarray) -> None:
        """Take outputs by position, except those that a recomputation has repeated."""
        if isinstance(values, np.ndarray):
            log = self.row_logs[part.kind]
            log.extend(values[log.first + len(log.rows) - part.start :])
        elif (scores := self.prompt_logprobs) is not None:
            repeated = self.request.scored_positions.start + len(scores) - part.start
            scores.extend(pack_logprobs(values, scores.top)[repeated:])

    def finish(self, finish: Finish, version: int) -> None:
        """The engine has let go of the sequence. An end that was seen here first takes priority."""
        if not self.request.is_watched:
            # All its tokens arrive now. Those from before the latest update have older versions.
            self.append(self.seq.tokens[len(self.request.prompt) :], None, version)
            self._versions[: len(self.seq.old_versions)] = self.seq.old_versions
        if self.finish_reason is None:
            self.finish_reason, self.error = finish
        try:
            if self.finish_reason == "error" and self.error is None:
                self.error = explain_dead_end(self.seq)
            elif self.finish_reason == "stop" and isinstance(self.seq.guide, Guide):
                self._check_grammar(self.seq.guide)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if not isinstance(error, RequestError):  # The tokenizer has raised, so drop the text.
            error, self.transcript = RequestError(repr(error), "internal_error"), None
        self.finish_reason, self.error = "error", error.with_traceback(None)

    def take_update(self, version: int, *, is_last: bool) -> RequestUpdate:
        """`version` is the weights' present one, for an update without tokens."""
        try:
            text = self._take_text(is_last)
        except Exception as error:
            text = ""
            self.fail(error)
        start, versions, logprobs = self._num_reported, self._versions, self._logprobs
        self._num_reported, self._versions = len(self.tokens), []
        self._logprobs = None if logprobs is None else LogprobLog(logprobs.top)
        num_before_stop = len(self.tokens) - (self.stop_token is not None)
        return RequestUpdate(
            self,
            start,
            self.tokens[start:],
            versions,
            versions[-1] if versions else version,
            text,
            self.transcript.marked if self.transcript else text,
            self.transcript.cleared if self.transcript else num_before_stop,
            logprobs,
            self.finish_reason if is_last else None,
            self.error if is_last else None,
        )

    def _append_until_stop_string(self, tokens: list[int]) -> None:
        transcript, min_tokens = self.transcript, self.request.params.min_tokens
        assert transcript
        try:
            for token in tokens:
                self.tokens.append(token)
                if token in self.seq.stop_tokens:
                    transcript.push_stop_token(token)
                else:
                    transcript.push([token], armed=len(self.tokens) > min_tokens)
                if transcript.stop:
                    self.finish_reason = "stop"
                    return
        except Exception as error:  # One request's text must not stop the others.
            self.fail(error)

    def _take_text(self, is_last: bool) -> str:
        if not (transcript := self.transcript):
            return ""
        end = len(self.tokens) - (self.stop_token is not None)
        if unread := self.tokens[transcript.pushed : end]:
            transcript.push(unread)
        if is_last:
            transcript.close()
            if self.request.params.include_stop_str_in_output:
                transcript.release_stop(self.stop_token)
        return transcript.take()

    def _check_grammar(self, guide: Guide) -> None:
        """Raise if the output, which has stopped, is not what its grammar promises."""
        transcript, drawn = self.transcript, len(self.tokens)
        shown = self.request.shows_stop or self.request.params.include_stop_str_in_output
        if transcript and transcript.stop:
            stop = f"the stop {brief(transcript.stop)}"
            endings = [transcript.stop if shown else ""]
            if transcript.stop.isspace():  # It only trims a grammar that ends with a line break.
                endings.append(transcript.stop)
            for ending in endings:
                guide = guide.replayed(self.tokens)  # The engine's own went on past the stop.
                if is_whole := guide.is_whole(transcript.cleared, transcript.overhang + ending):
                    break
        else:
            stop = f"the stop token {self.stop_token}"
            is_whole = self.stop_token is None or self.stop_token in guide.eos_ids
            is_whole = is_whole or guide.is_whole(drawn if shown else drawn - 1, "")
        if not is_whole:
            raise GrammarError(
                f"{guide.field} is not satisfied: {stop} cut the output short; remove that stop"
            )
        if fault := guide.schema_fault():
            raise GrammarError(f"{guide.field} is not satisfied by the finished value: {fault}")
