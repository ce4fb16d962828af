"""A Ray Data stage: `dataset.map_batches(GenerateStage, fn_constructor_kwargs=...)`.

A row's result depends on the row alone, so Ray may retry any batch on any actor. Importing this
starts neither JAX nor Ray, which leaves the driver's accelerators alone.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

import jaxmind
from jaxmind.extras import require_extra
from jaxmind.outputs import Delta
from jaxmind.sampling_params import SamplingParams
from jaxmind.seeds import row_seed
from jaxmind.validation import brief, check_instance

if TYPE_CHECKING:
    import pyarrow

_PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")
_SAMPLING_COLUMNS = frozenset(field.name for field in fields(SamplingParams))


class GenerateStage:
    """Adds each row's completion to it. Other keywords are those of `LLM`.

    With a seed, a row's text is the one that `jaxmind batch` gives for the same id.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        sampling_params: SamplingParams | None = None,
        *,
        prompt_column: str | None = None,
        id_column: str = "id",
        chat: bool = False,
        **settings: Any,
    ) -> None:
        require_extra("ray", "GenerateStage", "pyarrow")
        self._params = check_instance("sampling_params", sampling_params, SamplingParams)
        self._prompt_columns = (prompt_column,) if prompt_column else _PROMPT_COLUMNS
        self._id_column, self._chat = id_column, chat
        if id_column in _result_schema().names:
            raise ValueError(f"id_column={id_column!r} is a column of the results: rename it")
        self._llm = jaxmind.LLM(model, **settings)
        # Settings that this model cannot take should fail the stage, and not each of its rows.
        trial = replace(self._params, n=1, min_tokens=0, max_tokens=1)
        prompt = self._prompt({self._prompt_columns[0]: "Hello"}) if chat else [0]
        if error := self._llm.generate([prompt], trial, use_tqdm=False)[0].error:
            raise ValueError(error)

    def __call__(self, batch: Any) -> "pyarrow.Table":
        """Takes any of Ray's batch formats. A bad row gets an `error`; a failed engine raises."""
        import pyarrow

        table = _as_table(batch)
        self._check_columns(table.column_names)
        used = {self._id_column, *self._prompt_columns, *_SAMPLING_COLUMNS}
        rows = table.select([name for name in table.column_names if name in used]).to_pylist()
        results = pyarrow.Table.from_pylist(self._complete(_plain(rows)), _result_schema())
        names = [_unclashed(name, table.column_names) for name in table.column_names]
        return pyarrow.table([*table.columns, *results.columns], [*names, *results.column_names])

    def _check_columns(self, names: list[str]) -> None:
        if not any(name in names for name in self._prompt_columns):
            wanted = " or ".join(self._prompt_columns)
            raise ValueError(f"the columns {brief(names)} lack {wanted}: set prompt_column")
        if self._params.seed is not None and self._id_column not in names:
            raise ValueError(
                f"each row's seed comes from its id, and there is no column {self._id_column!r}: "
                "add one, or set id_column"
            )

    def _complete(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = [{} for _ in rows]
        under_way = []
        for row, result in zip(rows, results, strict=True):
            heard: SimpleQueue[Delta] = SimpleQueue()
            try:
                prompt, params = self._prompt(row), self._row_params(row)
                self._llm.submit(prompt, params, heard.put)
            except (ValueError, OverflowError) as error:
                result["error"] = str(error).replace("prompt 0 ", "the prompt ", 1)
            else:
                under_way.append((result, len(prompt), params.n, heard))
        for result, prompt_tokens, count, heard in under_way:
            samples = sorted((heard.get() for _ in range(count)), key=lambda delta: delta.sample)
            result |= _result(samples, prompt_tokens)
            if result["error"] and not self._llm.healthy:
                raise RuntimeError(result["error"])
        return results

    def _prompt(self, row: dict[str, Any]) -> list[int]:
        given = [row[name] for name in self._prompt_columns if row.get(name) not in (None, "")]
        if len(given) != 1:
            raise ValueError(f"the row needs exactly one of {', '.join(self._prompt_columns)}")
        [prompt] = given
        if self._chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt):
            return self._llm.encode_chats([prompt])[0]
        return self._llm.encode([prompt])[0]

    def _row_params(self, row: dict[str, Any]) -> SamplingParams:
        sampling = dict(vars(self._params))
        if self._params.seed is not None:
            if (row_id := row.get(self._id_column)) is None:
                raise ValueError(f"the row has no {self._id_column} to take its seed from")
            sampling["seed"] = row_seed(self._params.seed, row_id)
        for name, value in row.items():
            if name in _SAMPLING_COLUMNS and name != self._id_column and value == value:
                sampling[name] = _setting(name, value)
        return SamplingParams(**sampling)


def _as_table(batch: Any) -> "pyarrow.Table":
    import pyarrow

    if not isinstance(batch, Mapping):
        return pyarrow.table(batch)
    from ray.data.block import BlockAccessor  # Ray's own conversion, which knows tensors.

    return BlockAccessor.for_block(BlockAccessor.batch_to_block(batch)).to_arrow()


def _unclashed(name: str, names: list[str]) -> str:
    if name in _result_schema().names:
        while name in names:
            name = f"input_{name}"
    return name


def _setting(name: str, value: Any) -> Any:
    """Columns cannot hold objects of every shape, or in NumPy integers with gaps."""
    if name in ("response_format", "logit_bias") and isinstance(value, str):
        return json.loads(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _plain(value: Any) -> Any:
    """Without tensors, or the nulls by which Arrow gives each object its neighbours' keys."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _result(samples: list[Delta], prompt_tokens: int) -> dict[str, Any]:
    if errors := [sample.error for sample in samples if sample.error]:
        return {"error": errors[0]}
    completions = [{**vars(each), "top_logprobs": _ranked(each.top_logprobs)} for each in samples]
    return completions[0] | {
        "prompt_top_logprobs": _ranked(samples[0].prompt_top_logprobs),
        "prompt_tokens": prompt_tokens,
        "completion_tokens": sum(len(sample.token_ids) for sample in samples),
        "samples": completions if len(samples) > 1 else None,
    }


def _ranked(tops: list[dict[int, float]] | None) -> list[list[dict[str, float]]] | None:
    if tops is None:
        return None
    return [[{"token_id": token, "logprob": top[token]} for token in top] for top in tops]


def _result_schema() -> "pyarrow.Schema":
    """Fixed, so that a batch of nothing but errors has the same types as any other."""
    import pyarrow as pa

    logprobs = pa.list_(pa.float32())
    tops = pa.list_(pa.list_(pa.struct({"token_id": pa.int32(), "logprob": pa.float32()})))
    completion = {"text": pa.string(), "finish_reason": pa.string()}
    completion |= {"token_ids": pa.list_(pa.int32()), "logprobs": logprobs, "top_logprobs": tops}
    return pa.schema(
        completion
        | {"prompt_logprobs": logprobs, "prompt_top_logprobs": tops}
        | {"prompt_tokens": pa.int64(), "completion_tokens": pa.int64()}
        | {"samples": pa.list_(pa.struct(completion)), "error": pa.string()}
    )
