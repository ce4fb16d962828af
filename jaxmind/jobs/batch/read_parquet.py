"""Reads Parquet a few rows at a time."""

from collections.abc import Iterator
from itertools import count
from typing import IO, Any

from jaxmind.extras import require_extra
from jaxmind.jobs.batch.rows import MAX_ROW_SIZE, Row

_BATCH_ROWS = 64
_TOO_LARGE = f"over the limit of {MAX_ROW_SIZE:,} bytes"


def read_parquet(file: IO[bytes]) -> Iterator[Row]:
    require_extra("data", "Parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        # Without `buffer_size`, Arrow would read each row group into memory at once.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        _check(table)
        numbers = count(1)
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            for cells, number in zip(_convert(batch), numbers, strict=False):
                if isinstance(cells, str):
                    yield Row(number, error=cells)
                else:
                    yield Row(number, cells, layout="arrow")
    except (pyarrow.ArrowException, OSError) as error:  # Arrow raises either for damage.
        raise ValueError(f"it cannot be read as Parquet: {error}") from None


def _convert(batch: Any) -> list[dict[str, Any] | str]:
    """Each row's cells, or an error message. If the batch fails, its rows are tried one by one."""
    fault = f"the row is {_TOO_LARGE}"
    if batch.nbytes <= MAX_ROW_SIZE:
        try:
            return batch.to_pylist()
        except (OverflowError, ValueError) as error:
            fault = f"a cell has a value that Python lacks: {error}"
    if len(batch) <= 1:
        return [fault] * len(batch)
    return [row for index in range(len(batch)) for row in _convert(batch.slice(index, 1))]


def _check(table: Any) -> None:
    if len(set(names := table.schema_arrow.names)) < len(names):
        raise ValueError(f"two of the columns {', '.join(names)} share a name: rename one")
    # Arrow decodes whole pages, so a huge row cannot be skipped. Only the size of each row group is
    # known before decoding.
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        if group.total_byte_size > max(group.num_rows, 1) * MAX_ROW_SIZE:
            raise ValueError(f"the rows of row group {index} are on average {_TOO_LARGE}")
