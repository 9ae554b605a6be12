"""Arrow's columns as NumPy's, for Lance and parquet files."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wmrt.data.columns import Column, encoded_column


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def _get_storage(values: pa.Array) -> pa.Array:
    """Unwrap an extension array, such as a tensor or the Array2D of the `datasets` library."""
    return values.storage if isinstance(values, pa.ExtensionArray) else values


def holds_lists(column: pa.ChunkedArray) -> bool:
    return _is_list(getattr(column.type, "storage_type", column.type))


def describe(column: pa.ChunkedArray) -> Column:
    """Return the row shape and the dtype of a column, from its type and its first value that is not null."""
    values = _get_storage(column.combine_chunks()).drop_null().slice(0, 1)
    if not pa.types.is_nested(values.type) and len(values) and isinstance(values[0].as_py(), bytes):
        return encoded_column(values[0].as_py())
    shape = []
    while _is_list(values.type):
        values = _get_storage(values.drop_null().slice(0, 1).flatten())
        shape.append(len(values))
    dtype = np.dtype(values.type.to_pandas_dtype()).name if _is_number(values.type) else "text"
    return Column(tuple(shape), dtype)


def numbers(column: pa.ChunkedArray) -> np.ndarray:
    """Return a column of numbers, or of lists nested to any depth, as one array. A null becomes NaN."""
    return _convert_array(column.combine_chunks())


def _convert_array(values: pa.Array) -> np.ndarray:
    values = _get_storage(values)
    if pa.types.is_boolean(values.type) and values.null_count:
        values = values.cast(pa.float32())
    if not _is_list(values.type):
        return values.to_numpy(zero_copy_only=False)
    lengths = pc.call_function("list_value_length", [values]).drop_null().unique().to_pylist()
    if len(lengths) != 1:
        raise ValueError("its rows differ in length.")
    is_present = values.is_valid().to_numpy(zero_copy_only=False)
    elements = _convert_array(values.flatten())
    lists = elements.reshape(is_present.sum(), lengths[0], *elements.shape[1:])
    if is_present.all():
        return lists
    filled = np.full((len(values), *lists.shape[1:]), np.nan)
    filled[is_present] = lists
    return filled
