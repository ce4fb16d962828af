"""Runs or resumes a batch job. Every check that needs no model runs before the model loads."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from jaxmind.checkpoint.finding import find_model_or_base
from jaxmind.checkpoint.source import Source
from jaxmind.config import EngineConfig
from jaxmind.jobs.batch import version1
from jaxmind.jobs.batch.detect_format import choose_format
from jaxmind.jobs.batch.feeder import Feeder, Line
from jaxmind.jobs.batch.fingerprint import (
    Fingerprint,
    describe_adapters,
    describe_model,
    describe_settings,
    digest_file,
)
from jaxmind.jobs.batch.formats import Format
from jaxmind.jobs.batch.index import Index
from jaxmind.jobs.batch.input_file import InputFiles
from jaxmind.jobs.batch.journal import Journal
from jaxmind.jobs.batch.progress import Outcome, Progress
from jaxmind.jobs.batch.retry import Retry
from jaxmind.jobs.batch.spec import Job
from jaxmind.jobs.batch.state import FORMAT_VERSION, JobState, earlier_state, write_state
from jaxmind.models.families import read_spec
from jaxmind.protocol.plain import check_with_trial_request
from jaxmind.sampling_defaults import read_sampling_defaults
from jaxmind.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxmind.api.llm import LLM

_POLL_SECONDS = 0.1
_ALWAYS_STORED = ("prompt_column", "encoding")


@dataclass
class Summary:
    rows: int  # The rows in this shard.
    done: int = 0  # Finished in this run or an earlier one, including those that failed.
    failed: int = 0
    cut: int = 0  # Succeeded, but ended at a length limit.
    unfinished: int = 0  # Succeeded, but ended in their reasoning, with no answer.
    resumed: int = 0  # Done by earlier runs.
    tokens: int = 0
    seconds: float = 0.0
    stopped_by: signal.Signals | None = None


class EngineFailure(RuntimeError):
    """The engine failed, and no row is to blame. A rerun retries the rows that were in progress."""


def run_job(job: Job, start_engine: Callable[..., "LLM"]) -> Summary:
    earlier = stored = earlier_state(job.output)
    version = stored.format_version if stored else FORMAT_VERSION
    if stored and version == 1:
        job, earlier = version1.migrate(job, stored)
    settings = {"max_model_len": None, **job.settings}
    config = EngineConfig.from_keywords(settings)
    rows = job.reading.open(job.inputs)
    parser = job.reading.parser(job.chat_defaults)
    row_format = choose_format(
        rows, parser, job.sampling, job.model, version, job.reading.id_column
    )
    index = Index(rows, row_format)
    source, hf_config, applied = find_model_or_base(job.model, config)
    fingerprint = _fingerprint(job, rows, source, config, row_format, version)
    fingerprint["model"] |= describe_adapters(applied)
    context = _longest_context(config, hf_config)
    index.check_unchanged()
    with closing(Journal(job.output)) as journal:
        if earlier_state(job.output) != stored:
            raise ValueError(f"another process has begun to write {job.output}: run this again")
        retry = Retry(journal)
        if not earlier:
            retry.end()  # It is left from an output that has been deleted.
        reached, retrying = retry.apply(), bool(earlier and job.retry_failed) or retry.unfinished
        progress = Progress.read(job, journal, row_format, index, earlier, fingerprint, retrying)
        progress.check_changes(fingerprint, context)
        journal.drop_torn_line()
        if retrying:
            progress.mark_for_retry(set() if progress.changes else reached)
        if not progress.has_work(context):
            retry.end()
            return _summary(progress)
        with start_engine(job.model, **settings) as llm:
            params = SamplingParams(**row_format.sampling)
            check_with_trial_request(llm, params, parser.chat or bool(params.tools))
            parser.check_chat_defaults(llm)
            progress.check_context(llm.max_model_len)
            progress.requeue_rows(llm.max_model_len)
            # Before the state, which must not admit a higher limit until the retry is on record.
            if retrying and (progress.changes or not retry.unfinished):
                retry.start_over()
            total = len(index) if version >= 3 else None
            state = JobState(version, fingerprint, llm.max_model_len, total)
            if state != earlier:
                write_state(job.output, state)
            summary, tasks = _summary(progress), index.tasks(progress.row_mask(Outcome.TO_DO))
            feeder = Feeder(llm, row_format, tasks)
            with retry.running() if retrying else nullcontext(journal) as results:
                _generate(feeder, results, summary)
            if not summary.stopped_by:
                retry.end()
    return summary


def _fingerprint(
    job: Job,
    rows: InputFiles,
    source: Source,
    config: EngineConfig,
    row_format: Format,
    version: int,
) -> Fingerprint:
    defaults = {}
    if config.generation_config == "auto":
        defaults = read_sampling_defaults(source.read_json("generation_config.json", optional=True))
    settings = describe_settings(config, {**defaults, **row_format.sampling})
    # Record "unset", because in OpenAI's format the default limit depends on each row's URL.
    settings["max_tokens"] = row_format.sampling.get("max_tokens", "unset")
    reading: dict[str, Any] = {
        "content": " ".join(map(digest_file, job.inputs)),
        "shard": f"{job.shard}/{job.shards}",
        **asdict(job.reading),
        **asdict(job.chat_defaults),
    }
    # Only what is set, so that jobs that are older than these options still match.
    reading = {k: v for k, v in reading.items() if v is not None or k in _ALWAYS_STORED}
    if {*(encodings := [file.detected_encoding for file in rows.files])} != {"utf-8"}:
        reading["detected_encodings"] = encodings
    return {
        "model": describe_model(source, config, version),
        "input": reading,
        "settings": settings,
    }


def _longest_context(config: EngineConfig, hf_config: dict[str, Any]) -> int:
    """The `max_model_len` that will be in force, unless the pool is too small for it."""
    trained = read_spec(hf_config).max_len
    asked = config.max_model_len or trained
    return asked if config.allow_long_max_model_len else min(asked, trained)


def _summary(progress: Progress) -> Summary:
    failed = progress.count(Outcome.FAILED)
    done = progress.succeeded + failed
    unfinished = sum(progress.outcomes[row] != Outcome.TO_DO for row in progress.unfinished)
    rows = done + progress.count(Outcome.TO_DO)
    return Summary(rows, done, failed, progress.cut, unfinished, resumed=done)


def _generate(feeder: Feeder, journal: Journal, summary: Summary) -> None:
    def write(lines: list[Line]) -> None:
        if lines:
            journal.append(b"".join(line.content for line in lines))
            summary.done += len(lines)
            summary.failed += sum(line.failed for line in lines)
            summary.cut += sum(line.cut for line in lines)
            summary.unfinished += sum(line.unfinished for line in lines)
            bar.set_postfix_str(f"{summary.failed} failed, {summary.cut} cut", refresh=False)
            bar.update(len(lines))

    started = time.monotonic()
    bar = tqdm(desc="Generating", total=summary.rows, initial=summary.done, unit="row", smoothing=0)
    with _catching_signals() as caught, bar:
        while not (feeder.finished or feeder.engine_failure or caught):
            write([*feeder.turn(_POLL_SECONDS)])
            journal.sync()
        write([*feeder.collect()])
        # Sync now, because closing the engine first waits for its current step.
        journal.sync(max_delay=0)
    summary.tokens, summary.seconds = feeder.tokens, time.monotonic() - started
    if feeder.engine_failure:
        raise EngineFailure(
            f"stopped after {summary.done:,} of {summary.rows:,} rows, since "
            f"{feeder.engine_failure}; the same command resumes"
        )
    if summary.done < summary.rows:
        summary.stopped_by = caught[0]


@contextmanager
def _catching_signals() -> Iterator[list[signal.Signals]]:
    caught: list[signal.Signals] = []
    previous = {
        stop: signal.signal(stop, lambda number, _: caught.append(signal.Signals(number)))
        for stop in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield caught
    finally:
        for stop, handler in previous.items():
            signal.signal(stop, handler)
