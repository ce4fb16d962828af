"""Writes JSON records as Parquet, a batch at a time.

A first pass finds each column's type, since any record may bring a new column or widen one.
A column whose values share no type becomes text, with JSON for the values that are not.
"""

import json
import logging
from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto
from typing import IO, Any

from jaxmind.jobs.batch.formats import Record, is_openai_record
from jaxmind.protocol.columns import unclashed
from jaxmind.protocol.top_logprobs import ranked

logger = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 24
_MAX_FIELDS = 256  # An object with more keys is a mapping of data, and not a struct.
_MAX_DEPTH = 16


class Scalar(Enum):
    BOOL = auto()
    INT = auto()
    LARGE_INT = auto()  # A float cannot hold it exactly.
    FLOAT = auto()
    STRING = auto()
    MIXED = auto()


# None for null, a list with the shape of its items, or a dict with those of its fields.
Shape = Scalar | list[Any] | dict[str, Any] | None


def write_parquet(lines: Callable[[], Iterator[bytes]], file: IO[bytes]) -> None:
    import pyarrow
    import pyarrow.parquet

    shapes: dict[str, Shape] = {}
    for record in map(_record, lines()):
        for name, value in record.items():
            shapes[name] = _widened(shapes.get(name), value)
    mixed = [name for name, shape in shapes.items() if _is_mixed(shape)]
    if mixed:
        logger.info("Writing %s as text, since their values share no type", ", ".join(mixed))
    shapes |= dict.fromkeys(mixed, Scalar.STRING)
    schema = pyarrow.schema({_column_name(k, shapes): _arrow_type(x) for k, x in shapes.items()})
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for batch in _batches(lines()):
            columns = [
                [_as_text(r.get(name)) if name in mixed else r.get(name) for r in batch]
                for name in shapes
            ]
            writer.write_batch(pyarrow.record_batch(columns, schema))


def _batches(lines: Iterator[bytes]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for line in lines:
        batch.append(_record(line))
        if (size := size + len(line)) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _record(line: bytes) -> Record:
    """Top logprobs become lists, or every token id would be a field of a struct."""
    record = json.loads(line)
    if not is_openai_record(record):
        for sample in (record, *record.get("samples", ())):
            for name in sample.keys() & {"top_logprobs", "prompt_top_logprobs"}:
                sample[name] = ranked(sample[name])
    return record


def _widened(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The narrowest shape that holds `value` and all that `shape` holds."""
    if value is None or shape is Scalar.MIXED:
        return shape
    if depth > _MAX_DEPTH:
        return Scalar.MIXED
    if isinstance(value, list) and isinstance(shape, list | None):
        item = shape[0] if shape else None
        for each in value:
            item = _widened(item, each, depth + 1)
        return [item]
    if isinstance(value, dict) and isinstance(shape, dict | None):
        fields = shape or {}
        for name, each in value.items():
            fields[name] = _widened(fields.get(name), each, depth + 1)
        return fields if len(fields) <= _MAX_FIELDS else Scalar.MIXED
    if isinstance(shape, list | dict):
        return Scalar.MIXED
    kind = _scalar(value)
    if shape in (None, kind):
        return kind
    for wider in (Scalar.FLOAT, Scalar.LARGE_INT):
        if {shape, kind} == {Scalar.INT, wider}:
            return wider
    return Scalar.MIXED


def _scalar(value: Any) -> Scalar:
    match value:
        case bool():
            return Scalar.BOOL
        case int() if abs(value) < 2**63:
            return Scalar.INT if abs(value) <= 2**53 else Scalar.LARGE_INT
        case float():
            return Scalar.FLOAT
        case str() if _encodable(value) == value:
            return Scalar.STRING
    return Scalar.MIXED


def _is_mixed(shape: Shape) -> bool:
    if isinstance(shape, dict):  # Parquet has no struct without fields.
        has_bad_name = any(_encodable(name) != name for name in shape)
        return not shape or has_bad_name or any(map(_is_mixed, shape.values()))
    return _is_mixed(shape[0]) if isinstance(shape, list) else shape is Scalar.MIXED


def _arrow_type(shape: Shape) -> Any:
    import pyarrow as pa

    if isinstance(shape, dict):
        return pa.struct({name: _arrow_type(field) for name, field in shape.items()})
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0]))
    scalars = {Scalar.BOOL: pa.bool_(), Scalar.FLOAT: pa.float64(), Scalar.STRING: pa.string()}
    return pa.null() if shape is None else scalars.get(shape, pa.int64())


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    return _encodable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _column_name(name: str, names: Collection[str]) -> str:
    escaped = _encodable(name)
    return name if escaped == name else unclashed(escaped, names, ())


def _encodable(text: str) -> str:
    """Parquet's text is UTF-8, which has no lone surrogates."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
