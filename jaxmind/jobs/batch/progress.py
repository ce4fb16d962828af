"""Reads which rows the output already has, and decides whether a changed command may resume it.

A change is accepted if every row that succeeded would get the same result. The rows that failed
then run again. If the context has grown, so do the rows that the old context cut short. A retry
runs every row that was cut short, so it may raise the limit that cut them.
"""

import json
import math
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from itertools import compress, repeat, zip_longest
from typing import NoReturn

from jaxmind.jobs.batch.fingerprint import Fingerprint, differences
from jaxmind.jobs.batch.formats import Format, RecordSummary
from jaxmind.jobs.batch.index import Index
from jaxmind.jobs.batch.input_file import InputFiles
from jaxmind.jobs.batch.journal import Journal
from jaxmind.jobs.batch.rows import Row
from jaxmind.jobs.batch.spec import Job, ReadOptions
from jaxmind.jobs.batch.state import JobState
from jaxmind.protocol.errors import INPUT_FAULTS
from jaxmind.protocol.job_parser import JobParser
from jaxmind.protocol.requests import COMPLETION_TOKENS

_READ_OPTIONS = {option.name for option in fields(ReadOptions)}
_CONTEXT_SETTINGS = {"max_model_len", "allow_long_max_model_len"}


class Outcome(IntEnum):
    OTHER_SHARD = 0
    TO_DO = 1
    COMPLETE = 2
    CUT_BY_MAX_TOKENS = 3
    CUT_BY_CONTEXT = 4
    CUT_BY_OWN_LIMIT = 5
    FAILED = 6


_CUT = (Outcome.CUT_BY_MAX_TOKENS, Outcome.CUT_BY_CONTEXT, Outcome.CUT_BY_OWN_LIMIT)


@dataclass
class Progress:
    job: Job
    journal: Journal
    row_format: Format
    outcomes: bytearray  # By row number.
    earlier: JobState | None
    changes: dict[str, str]
    retrying: bool
    # Upper bounds in tokens on the length of a successful row, with and without its prompt.
    longest: int = 0
    longest_answer: int = 0
    unfinished: set[int] = field(default_factory=set)  # Rows that ended in their reasoning.

    @classmethod
    def read(
        cls,
        job: Job,
        journal: Journal,
        row_format: Format,
        index: Index,
        earlier: JobState | None,
        fingerprint: Fingerprint,
        retrying: bool,
    ) -> "Progress":
        outcomes = bytearray([Outcome.OTHER_SHARD]) * (len(index) + 1)  # Rows count from 1.
        for number in range(job.shard + 1, len(index) + 1, job.shards):
            outcomes[number] = Outcome.TO_DO
        changes = differences(earlier.fingerprint, fingerprint) if earlier else {}
        progress = cls(job, journal, row_format, outcomes, earlier, changes, retrying)
        if changes.keys() & {"content", "shard"}:
            progress._reject_changes()
        if earlier:
            progress._read_outcomes(index, earlier)
        return progress

    def count(self, *outcomes: Outcome) -> int:
        return sum(map(self.outcomes.count, outcomes))

    def row_mask(self, *outcomes: Outcome) -> bytearray:
        """For each row number, 1 if the row has one of these outcomes, and otherwise 0."""
        return self.outcomes.translate(bytes(code in outcomes for code in range(256)))

    @property
    def succeeded(self) -> int:
        return self.count(Outcome.COMPLETE, *_CUT)

    @property
    def cut(self) -> int:
        return self.count(*_CUT)

    def check_changes(self, fingerprint: Fingerprint, context: int) -> None:
        """Raise ValueError if the command has changed in a way that could alter a successful row.
        `context` is the most tokens that the new command allows in a row."""
        if not (self.earlier and self.changes and self.succeeded):
            return
        stored, changed = self.earlier.fingerprint, self.changes.keys()
        if changed - {*_READ_OPTIONS, *_CONTEXT_SETTINGS, "max_tokens", "detected_encodings"}:
            self._reject_changes()
        if changed & _CONTEXT_SETTINGS and context < self.earlier.context_tokens:
            self._reject_changes()
        if "max_tokens" in changed:
            before, now = _max_tokens(stored), _max_tokens(fingerprint)
            # If max_tokens was unset, chats in OpenAI's format had no limit, so any limit is lower.
            may_cut_sooner = now < before or stored["settings"].get("max_tokens") == "unset"
            if may_cut_sooner and self.longest_answer > now:
                self._reject_changes()
            if (cut := self.count(Outcome.CUT_BY_MAX_TOKENS)) and not self.retrying:
                self._reject_changes(f"add --retry-failed to run the {cut:,} cut rows again, ")
        if changed & {*_READ_OPTIONS, "detected_encodings"}:
            options = {
                name: value for name, value in stored["input"].items() if name in _READ_OPTIONS
            }
            if not self._reads_the_same(
                ReadOptions(**options), stored["input"].get("detected_encodings")
            ):
                self._reject_changes()

    def mark_for_retry(self, reached: set[int]) -> None:
        """Mark failed, cut and unfinished rows as to do, unless the retry has `reached` them."""
        again = self.row_mask(Outcome.FAILED, *_CUT)
        for number in self.unfinished.union(compress(range(len(again)), again)) - reached:
            self.outcomes[number] = Outcome.TO_DO

    def has_work(self, context: int) -> bool:
        """Whether any row may need to run. If `context` has grown, the model must be loaded to
        learn how much of it fits in the KV pool."""
        may_grow = self.earlier is not None and context > self.earlier.context_tokens
        return self.count(Outcome.TO_DO, *self._to_retry(may_grow)) > 0

    def check_context(self, context: int) -> None:
        """Raise ValueError if the loaded engine's `max_model_len` is too short for this job."""
        if not self.earlier:
            return
        before = self.earlier.context_tokens
        if context < before and self.longest:
            # Without max_model_len the pool's size sets the context, which then varies a little
            # between machines. Accept a smaller one if every finished row fits in it.
            left_to_pool = self.earlier.fingerprint["settings"].get("max_model_len") is None
            if not left_to_pool or self.longest >= context:
                raise ValueError(
                    f"the KV pool now limits a row to {context} tokens, where the earlier results "
                    f"had {before}: size it as before, or choose another output"
                )

    def requeue_rows(self, context: int) -> None:
        """Remove the records of the rows that must run again, and mark them as to do. `context` is
        the loaded engine's `max_model_len`."""
        grows = self.earlier is not None and context > self.earlier.context_tokens
        again = self.row_mask(*self._to_retry(grows))
        if any(again):
            self.journal.keep_only(lambda line: not again[self._summarize(line).number])
            for number in compress(range(len(again)), again):
                self.outcomes[number] = Outcome.TO_DO

    def _to_retry(self, context_grows: bool) -> tuple[Outcome, ...]:
        if self.retrying:  # Its rows are marked already.
            return ()
        if context_grows:
            return Outcome.FAILED, Outcome.CUT_BY_CONTEXT
        return (Outcome.FAILED,) if self.changes else ()

    def _read_outcomes(self, index: Index, earlier: JobState) -> None:
        limit = _max_tokens(earlier.fingerprint)
        for line_number, line in self.journal.lines():
            try:
                summary = self._summarize(line)
                # The ids must match, except for a failed row after a change: if it could not be
                # read before, its id was unknown.
                is_ours = (
                    summary.number > 0
                    and self.outcomes[summary.number] == Outcome.TO_DO
                    and (
                        summary.id == index.id_of(summary.number)
                        or (summary.failed and (bool(self.changes) or self.retrying))
                    )
                )
            except (ValueError, TypeError, LookupError):
                is_ours = False
            if not is_ours and self.changes:
                self._reject_changes()
            if not is_ours or not line.endswith(b"\n"):
                raise ValueError(
                    f"line {line_number} of {self.journal.path} is damaged, repeated or not this "
                    "job's: delete that line, or choose another output"
                )
            self.outcomes[summary.number] = _outcome(summary, limit, earlier.context_tokens)
            if summary.unfinished:
                self.unfinished.add(summary.number)
            self.longest = max(self.longest, summary.prompt_tokens + summary.completion_tokens)
            self.longest_answer = max(self.longest_answer, summary.completion_tokens)

    def _summarize(self, line: bytes) -> RecordSummary:
        return self.row_format.summarize(json.loads(line))

    def _reads_the_same(self, before: ReadOptions, detected: list[str] | None) -> bool:
        """Whether every successful row is parsed the same with the old options and the new."""
        now, paths = self.job.reading, self.job.inputs
        old_files = [
            file if file.is_binary else replace(file, encoding=file.encoding or encoding)
            for file, encoding in zip(
                before.open(paths).files, detected or repeat("utf-8"), strict=False
            )
        ]
        pairs = zip_longest(InputFiles(tuple(old_files)).rows(), now.open(paths).rows())
        succeeded = self.row_mask(Outcome.COMPLETE, *_CUT)[1:]
        old_parser, new_parser = (each.parser(self.job.chat_defaults) for each in (before, now))
        return all(
            _parsed_repr(old, old_parser) == _parsed_repr(new, new_parser)
            for old, new in compress(pairs, succeeded)
        )

    def _reject_changes(self, remedy: str = "") -> NoReturn:
        raise ValueError(
            f"{self.journal.path} holds the results of a different job "
            f"({'; '.join(self.changes.values())}): undo that, {remedy}or choose another output"
        )


def _outcome(summary: RecordSummary, max_tokens: float, context: int) -> Outcome:
    if summary.failed:
        return Outcome.FAILED
    if not summary.cut:
        return Outcome.COMPLETE
    generated = summary.completion_tokens
    at_limit = generated == max_tokens if summary.samples == 1 else generated >= max_tokens
    if at_limit and summary.prompt_tokens + max_tokens < context:
        return Outcome.CUT_BY_MAX_TOKENS
    if summary.prompt_tokens + generated >= context:
        return Outcome.CUT_BY_CONTEXT
    return Outcome.CUT_BY_OWN_LIMIT


def _max_tokens(fingerprint: Fingerprint) -> float:
    """The lowest limit that the job gives a row without one of its own."""
    stored = fingerprint["settings"].get("max_tokens")
    if stored == "unset":
        return COMPLETION_TOKENS
    return stored or math.inf


def _parsed_repr(row: Row | None, parser: JobParser) -> str | None:
    """The row as it is parsed, for comparison. It is a repr, so that NaN equals NaN."""
    if row is None:
        return None
    try:
        return repr((row.cells, parser.select(row.cells, row.layout)))
    except INPUT_FAULTS:  # It is not a valid row of the plain format.
        return repr(row.cells)
