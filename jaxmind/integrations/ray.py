"""A Ray Data stage: `dataset.map_batches(GenerateStage, fn_constructor_kwargs=...)`.

A row's result depends only on that row, so Ray may retry any batch on any actor. Importing this
module starts neither JAX nor Ray, so the driver does not claim an accelerator.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import jaxmind
from jaxmind.extras import require_extra
from jaxmind.outputs import Delta
from jaxmind.protocol.cells import from_arrow, is_blank
from jaxmind.protocol.columns import Columns, find_columns, unclashed
from jaxmind.protocol.errors import INPUT_FAULTS
from jaxmind.protocol.field_names import ARRAY_FIELDS
from jaxmind.protocol.job_parser import ChatDefaults, JobParser
from jaxmind.protocol.plain import (
    check_samples,
    check_with_trial_request,
    engine_failure,
    reply_fields,
    seeded,
)
from jaxmind.protocol.top_logprobs import ranked
from jaxmind.sampling_params import SamplingParams, whole_answer_params
from jaxmind.validation import brief, check_instance, check_strings

if TYPE_CHECKING:
    import pyarrow

ResultColumns = dict[str, Any]  # Some of the columns of `_result_schema`.


class GenerateStage:
    """Adds each row's completion to it. Other keywords are those of `LLM`.

    A SamplingParams sets every field. A dict sets some, and the others default as they do in
    `jaxmind batch`. With a seed, a row's text is the one that the command gives for the same id.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
        *,
        prompt_column: str | None = None,
        id_column: str = "id",
        chat: bool = False,
        prompt_template: str | None = None,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        data_columns: Sequence[str] = (),
        setting_columns: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        require_extra("ray", "GenerateStage", "ray", "pyarrow")
        if isinstance(sampling_params, Mapping | None):
            given = dict(sampling_params or {})
        else:
            given = dict(vars(check_instance("sampling_params", sampling_params, SamplingParams)))
        params = whole_answer_params(given)
        if given.pop("structured_outputs", None):  # Under this name, a row can replace it.
            given["response_format"] = params.response_format
        if arrays := [name for name in ARRAY_FIELDS if given.get(name)]:
            raise ValueError(f"the results have no column for {arrays[0]}: leave it out")
        if id_column in _result_schema().names:
            raise ValueError(f"id_column={id_column!r} is a column of the results: rename it")
        # Treat the id column as data, even if it has the name of a setting.
        data = (id_column, *check_strings("data_columns", data_columns))
        used = check_strings("setting_columns", setting_columns)
        columns = Columns(prompt_column, data, used, as_flags=False)
        chat_defaults = ChatDefaults(system, chat_template_kwargs)
        self._parser = JobParser.create(columns, chat, prompt_template, chat_defaults)
        self._llm = jaxmind.LLM(model, **{"max_model_len": None, **settings})
        self._sampling = {"max_tokens": None, **given, "seed": params.seed}
        self._id_column = id_column
        self._is_first_batch = True
        check_with_trial_request(self._llm, params, self._parser.chat)
        self._parser.check_chat_defaults(self._llm)

    def __call__(self, batch: Any) -> "pyarrow.Table":
        """Takes any of Ray's batch formats. A bad row gets an `error`; a failed engine raises."""
        import pyarrow
        from ray.data.block import BlockAccessor  # Ray's own conversion, which knows tensors.

        table = BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()
        names = table.column_names
        self._check_columns(names)
        columns = self._parser.columns
        prompts, settings = (
            find_columns(names, self._parser.prompt_sources),
            columns.settings(names),
        )
        used = {self._id_column, *prompts.values(), *settings.values()}
        rows = table.select([name for name in names if name in used]).to_pylist()
        # Only the first batch raises. Later, an ambiguous cell fails only its own row, so that it
        # cannot end a running job.
        if self._is_first_batch:
            for row in rows:
                columns.check(row, "arrow")
            self._is_first_batch = False
        waits = [self._submit(row) for row in rows]
        results = pyarrow.Table.from_pylist([wait() for wait in waits], _result_schema())
        kept = [unclashed(name, results.column_names, names) for name in names]
        return pyarrow.table([*table.columns, *results.columns], [*kept, *results.column_names])

    def _check_columns(self, names: list[str]) -> None:
        if not find_columns(names, self._parser.prompt_sources):
            wanted = " or ".join(self._parser.prompt_sources)
            raise ValueError(f"the columns {brief(names)} lack {wanted}: set prompt_column")
        if self._sampling["seed"] is not None and self._id_column not in names:
            raise ValueError(
                f"each row's seed comes from its id, and there is no column {self._id_column!r}: "
                "add one, or set id_column"
            )

    def _submit(self, row: dict[str, Any]) -> Callable[[], ResultColumns]:
        """Submit the row to the engine, and return a function that waits for its result."""
        finished: SimpleQueue[Delta] = SimpleQueue()
        try:
            self._parser.columns.check(row, "arrow")
            defaults = seeded(self._sampling, self._id_of(row))
            prompt, params, _, adapter = self._parser.parse(row, "arrow", defaults, self._llm)
            self._llm.submit(prompt, params, finished.put, lora_request=adapter)
        except INPUT_FAULTS as error:
            failure = {"error": str(error)}
            return lambda: failure
        return lambda: self._result([finished.get() for _ in range(params.n)], params, len(prompt))

    def _id_of(self, row: dict[str, Any]) -> object:
        cell = from_arrow(row.get(self._id_column))
        if is_blank(cell) and self._sampling["seed"] is not None:
            raise ValueError(f"the row has no {self._id_column} to take its seed from")
        # In NumPy's format, one missing id turns the integers of its whole batch into floats.
        return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

    def _result(
        self, samples: list[Delta], params: SamplingParams, prompt_tokens: int
    ) -> ResultColumns:
        samples.sort(key=lambda sample: sample.sample)
        for sample in samples:
            if cause := engine_failure(sample):
                raise RuntimeError(cause)
        try:
            check_samples(samples, params)
        except ValueError as error:
            return {"error": str(error)}
        completions = [
            vars(one) | reply_fields(one) | {"top_logprobs": ranked(one.top_logprobs)}
            for one in samples
        ]
        return completions[0] | {
            "prompt_top_logprobs": ranked(samples[0].prompt_top_logprobs),
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sum(len(sample.token_ids) for sample in samples),
            "samples": completions if len(samples) > 1 else None,
        }


def _result_schema() -> "pyarrow.Schema":
    """The schema is fixed, so that a batch with only errors has the same types as any other."""
    import pyarrow as pa

    logprobs = pa.list_(pa.float32())
    tops = pa.list_(pa.list_(pa.struct({"token_id": pa.int32(), "logprob": pa.float32()})))
    completion = {"text": pa.string(), "finish_reason": pa.string()}
    completion |= {"token_ids": pa.list_(pa.int32()), "logprobs": logprobs, "top_logprobs": tops}
    function = pa.struct({"name": pa.string(), "arguments": pa.string()})
    call = pa.struct({"id": pa.string(), "type": pa.string(), "function": function})
    completion |= {"reasoning": pa.string(), "reasoning_unfinished": pa.bool_()}
    completion |= {"tool_calls": pa.list_(call)}
    return pa.schema(
        completion
        | {"prompt_logprobs": logprobs, "prompt_top_logprobs": tops}
        | {"prompt_tokens": pa.int64(), "completion_tokens": pa.int64()}
        | {"samples": pa.list_(pa.struct(completion)), "error": pa.string()}
    )
