"""What the operators that work on each value alone compute, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qtool.model import Array
from qtool.operators.record import Trait
from qtool.operators.table import has_trait, record_of


def _gelu(x: Array, approximate: bool = False) -> Array:
    if approximate:
        return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)
    return np.asarray(x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2)


def _leaky(x: Array, alpha: Any = 0.0) -> Array:
    return np.where(x > 0, x, alpha * x)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ABS": np.abs,
    "ADD": np.add,
    "CAST": np.float64,
    "DIV": np.divide,
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "EXP": np.exp,
    "GELU": _gelu,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "LEAKY_RELU": _leaky,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "LOG": np.log,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "MUL": np.multiply,
    "NEG": np.negative,
    "POW": np.power,
    "PRELU": _leaky,
    "SELECT": np.where,
    "SELECT_V2": np.where,
    "SIGN": np.sign,
    "SQUARE": np.square,
    "SUB": np.subtract,
    "TANH": np.tanh,
}


def can_apply(kind: str) -> bool:
    return kind in _FUNCTIONS or has_trait(kind, Trait.CLAMPS)


def applied(kind: str, *operands: Array, **options: Any) -> Array:
    if has_trait(kind, Trait.CLAMPS) and (limits := record_of(kind).flat_outside):
        return np.asarray(np.clip(operands[0], *limits))
    return np.asarray(_FUNCTIONS[kind](*operands, **options))
