"""Well-known containers, taken apart as their users see them: with labels, types and masks.

They are known by their package and class name, so that nothing is imported for them. A value that
is not in memory is never loaded or computed.
"""

import io
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

Parts = dict[str, Any]


class Lazy:
    """Stands for values that have not been computed. Only the recipe for them can be compared."""

    def __init__(self, recipe: object) -> None:
        self._recipe = recipe


def parts_of(value: Any) -> Parts | None:
    """Return the named parts of a well-known container, or None for any other value."""
    view = _view_for(type(value))  # type: ignore[arg-type]
    return view(value) if view else None


@cache
def _view_for(kind: type) -> Callable[[Any], Parts] | None:
    names = ((str(one.__module__).partition(".")[0], one.__name__) for one in kind.__mro__)
    return next(filter(None, map(_VIEWS.get, names)), None)


def _frame(frame: Any) -> Parts:
    """Take a DataFrame apart. Each column keeps its own type, and is judged by itself."""
    columns = {
        f"column {position}, {label!s}": _column(column)
        for position, (label, column) in enumerate(frame.items())
    }
    return {"columns": frame.columns, "index": frame.index, **columns, "attrs": dict(frame.attrs)}


def _series(series: Any) -> Parts:
    return {
        "name": series.name,
        "index": series.index,
        "values": _column(series),
        "attrs": dict(series.attrs),
    }


def _index(index: Any) -> Parts:
    levels = [_column(index.get_level_values(level)) for level in range(index.nlevels)]
    return {
        "names": list(index.names),
        "labels": levels if levels[1:] else levels[0],
        "frequency": getattr(index, "freqstr", None),
    }


def _column(labelled: Any) -> Any:
    """Return the values of a Series or an Index, as a NumPy array if they have a NumPy type."""
    return labelled.to_numpy() if isinstance(labelled.dtype, np.dtype) else labelled.array


def _extension_array(array: Any) -> Parts:
    """Take apart an array of one of pandas' own types, such as Int64 or a time with its zone."""
    dtype, missing = array.dtype, np.asarray(array.isna())
    parts: Parts = {"dtype": str(dtype), "missing": missing}
    if hasattr(dtype, "categories"):
        parts |= {"categories": dtype.categories, "ordered": dtype.ordered}
        return parts | {"codes": array.codes.astype(np.int64)}
    if hasattr(array, "asi8"):  # times, as whole numbers of the unit that the dtype names
        return parts | {"values": array.asi8}
    if dtype.kind in "biuf" and hasattr(dtype, "numpy_dtype"):
        return parts | {"values": array.to_numpy(dtype.numpy_dtype, na_value=dtype.kind == "b")}
    return parts | {"values": np.asarray(array[~missing], dtype=object).tolist()}


def _variable(variable: Any) -> Parts:
    """Take an xarray Variable apart. Its values are read only if they are in memory."""
    values = np.asarray(variable.values) if variable._in_memory else Lazy(variable._data)
    return {
        "dims": list(variable.dims),
        "shape": list(variable.shape),
        "dtype": str(variable.dtype),
        "values": values,
        "attrs": dict(variable.attrs),
    }


def _data_array(array: Any) -> Parts:
    return {"name": array.name, **_variable(array.variable), "coords": dict(array.coords.variables)}


def _dataset(dataset: Any) -> Parts:
    coordinates = dict(dataset.coords.variables)
    variables = {name: one for name, one in dataset.variables.items() if name not in coordinates}
    return {"data_vars": variables, "coords": coordinates, "attrs": dict(dataset.attrs)}


def _data_tree(tree: Any) -> Parts:
    return {"name": tree.name, "dataset": tree.to_dataset(), "children": dict(tree.children)}


def _dask_array(array: Any) -> Parts:
    """Describe a dask array. Its name is a hash of the computation that would give its values."""
    return {"shape": list(array.shape), "dtype": str(array.dtype), "values": Lazy(array.name)}


def _masked(array: Any) -> Parts:
    """Take a masked array apart. What lies under the mask is no part of its value."""
    mask = np.ma.getmaskarray(array)
    values = np.array(np.ma.getdata(array))
    if not values.dtype.names:
        values[mask] = np.zeros((), values.dtype)
    return {"mask": mask, "values": values}


def _sparse(matrix: Any) -> Parts:
    """Take a sparse matrix apart without filling it in. The order of its entries plays no part."""
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    entries.eliminate_zeros()
    positions = getattr(entries, "coords", None) or (entries.row, entries.col)
    return {
        "format": matrix.format,
        "shape": list(matrix.shape),
        "positions": np.array(positions, dtype=np.int64),
        "values": entries.data,
    }


def _ordered(mapping: Any) -> Parts:
    return {"order": list(OrderedDict.keys(mapping)), "items": dict(OrderedDict.items(mapping))}


def _stream(stream: io.StringIO | io.BytesIO) -> Parts:
    return {"content": None if stream.closed else stream.getvalue()}


def _log_record(record: Any) -> Parts:
    """Take a log record apart. When and on which line it was made is no part of what it says."""
    return {"name": record.name, "level": record.levelno, "msg": record.msg, "args": record.args}


def _logger(logger: Any) -> Parts:
    """Take a logger apart, without the manager through which it knows every other."""
    return {name: getattr(logger, name) for name in ("name", "level", "handlers", "parent")}


def _captured_log(handler: Any) -> Parts:
    return {"records": handler.records}  # its text has the number of each one's line


def _warning(caught: Any) -> Parts:
    return {"category": caught.category}  # its words may change, as those of an error may


_VIEWS: dict[tuple[str, str], Callable[[Any], Parts]] = {
    ("pandas", "DataFrame"): _frame,
    ("pandas", "Series"): _series,
    ("pandas", "Index"): _index,
    ("pandas", "ExtensionArray"): _extension_array,
    ("xarray", "Variable"): _variable,
    ("xarray", "DataArray"): _data_array,
    ("xarray", "Dataset"): _dataset,
    ("xarray", "DataTree"): _data_tree,
    ("dask", "Array"): _dask_array,
    ("numpy", "MaskedArray"): _masked,
    ("scipy", "_spbase"): _sparse,
    ("scipy", "spmatrix"): _sparse,
    ("collections", "OrderedDict"): _ordered,
    ("logging", "LogRecord"): _log_record,
    ("logging", "Logger"): _logger,
    ("_pytest", "LogCaptureHandler"): _captured_log,
    ("warnings", "WarningMessage"): _warning,
    ("_io", "StringIO"): _stream,
    ("_io", "BytesIO"): _stream,
}
