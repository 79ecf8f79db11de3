"""Element types, and the reductions that make sense for each."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from redist.errors import RedistError, one_of

_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")
_KINDS = {
    "bool": {"bool": 1},
    "integer": {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)},
    "float": {f"float8_{form}": 1 for form in _FLOAT8}
    | {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8},
    "complex": {"complex64": 8, "complex128": 16},
}
_SENSIBLE = {
    "bool": ("and", "or", "max", "min"),
    "integer": ("sum", "prod", "max", "min", "and", "or"),
    "float": ("sum", "mean", "prod", "max", "min"),
    "complex": ("sum", "mean", "prod"),
}
ITEMSIZE = {name: size for sizes in _KINDS.values() for name, size in sizes.items()}
KIND = {name: kind for kind, sizes in _KINDS.items() for name in sizes}
REDUCTIONS = ("sum", "mean", "max", "min", "prod", "and", "or")


def dtype_name(dtype: Any) -> str:
    """redist's name for a dtype given by name, or as numpy's, JAX's or PyTorch's object."""
    if type(dtype) is str and dtype in ITEMSIZE:
        return dtype
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, type):
        with suppress(TypeError):  # an abstract type, such as numpy.floating
            name = np.dtype(dtype).name
    return one_of("dtype", name, ITEMSIZE)


def numpy_dtype(name: str) -> np.dtype:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


def check_reduction(reduce: str, dtype: str) -> None:
    sensible = _SENSIBLE[KIND[dtype]]
    if reduce not in sensible:
        raise RedistError(
            f"a pending {reduce} makes no sense for {dtype}; change the dtype or use {', '.join(sensible)}"
        )


def identity(reduce: str, dtype: str) -> np.ndarray:
    """The value that leaves a reduction unchanged, as a scalar array."""
    import ml_dtypes

    as_numpy = numpy_dtype(dtype)
    if reduce == "and" or (reduce, dtype) == ("min", "bool"):
        return ~np.zeros((), as_numpy)
    if reduce not in ("max", "min") or dtype == "bool":
        return np.array(reduce == "prod", as_numpy)
    if KIND[dtype] == "integer":
        return np.array(getattr(np.iinfo(as_numpy), "min" if reduce == "max" else "max"), as_numpy)
    largest = float(ml_dtypes.finfo(as_numpy).max) if "fn" in dtype else np.inf  # "fn" types lack infinity
    return np.array(-largest if reduce == "max" else largest, as_numpy)
