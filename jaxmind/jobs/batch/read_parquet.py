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
        # Without a buffer of its own, Arrow would read each row group whole.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        _check(table)
        numbers = count(1)
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            small = batch.nbytes <= MAX_ROW_SIZE
            for part in [batch] if small else [batch.slice(i, 1) for i in range(len(batch))]:
                if part.nbytes > MAX_ROW_SIZE:
                    yield Row(next(numbers), error=f"the row is {_TOO_LARGE}")
                else:
                    yield from (Row(next(numbers), cells) for cells in part.to_pylist())
    except pyarrow.ArrowException as error:
        raise ValueError(f"it cannot be read as Parquet: {error}") from None


def _check(table: Any) -> None:
    if len(set(names := table.schema_arrow.names)) < len(names):
        raise ValueError(f"two of the columns {', '.join(names)} share a name: rename one")
    # Arrow decodes whole pages, and only the groups' sizes are known before it does.
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        if group.total_byte_size > max(group.num_rows, 1) * MAX_ROW_SIZE:
            raise ValueError(f"the rows of row group {index} are on average {_TOO_LARGE}")
