"""Elementwise functions. Each takes the array library, the result, the inputs and then its parameters.

The result may be one of the inputs, so none is written before the inputs have been read.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from netfit.inference_engine.kernels.arrays import Values

_LARGE = 20.0
"""Past this, exp(x) + 1 equals exp(x) in float32."""
_NORMAL_LOGIT = (
    *(6.92765742e-13, -1.22155193e-10, 9.09765504e-9, -3.7138555e-7, 8.89920089e-6),
    *(-1.14843698e-4, -5.68244719e-5, 0.0726598055, 1.59577109),
)
_ERF_IS_ONE = 3.92
_ERF_ABOVE = (2.05008153e-6, 2.84883468e-4, 3.76564947e-3, 0.0527488246, 0.190407217, 1.12837915)
_ERF_BELOW = (3.80916949e-5, 1.1625434e-3, 0.0149692821, 0.114109424, 0.502076744, 1.0)


def _plain(name: str) -> Callable[..., object]:
    return lambda xp, out, *inputs: getattr(xp, name)(*inputs, out=out)


def _one_plus_exp(xp: Any, x: Values, factor: float) -> Values:
    values = x * factor
    xp.exp(values, out=values)
    values += 1
    return values


def _mish(xp: Any, out: Values, x: Values) -> None:
    """tanh(log(1 + e)) is n / (n + 2), where n = e * (e + 2)."""
    n = xp.exp(xp.clip(x, None, _LARGE))
    n *= n + 2
    n /= n + 2
    xp.multiply(x, n, out=out)


def _softplus(xp: Any, out: Values, x: Values) -> None:
    xp.add(xp.log1p(xp.exp(-xp.abs(x))), xp.clip(x, 0, None), out=out)


def _elu(xp: Any, out: Values, x: Values, alpha: float, gamma: float = 1.0) -> None:
    xp.multiply(alpha * xp.expm1(xp.clip(x, None, 0)) + xp.clip(x, 0, None), gamma, out=out)


def _erf(xp: Any, x: Values) -> Values:
    """NumPy has none. This is a minimax quotient of polynomials, right to 4e-7 in float32."""
    inside = xp.clip(x, -_ERF_IS_ONE, _ERF_IS_ONE)
    square = inside * inside
    result = _polynomial(square, _ERF_ABOVE)
    result *= inside
    result /= _polynomial(square, _ERF_BELOW)
    return xp.where(inside == x, result, inside / _ERF_IS_ONE)


def _polynomial(x: Values, coefficients: Sequence[float]) -> Values:
    total = x * coefficients[0]
    for each in coefficients[1:-1]:
        total += each
        total *= x
    total += coefficients[-1]
    return total


def _gelu(xp: Any, out: Values, x: Values) -> None:
    """By normal_logit in loops/functions.h."""
    xp.divide(x, _one_plus_exp(xp, x * _polynomial(xp.clip(x * x, None, 36), _NORMAL_LOGIT), -1), out=out)


def _gelu_tanh(xp: Any, out: Values, x: Values) -> None:
    xp.divide(x, _one_plus_exp(xp, x * (1.59576912 + 0.0713548163 * x * x), -1), out=out)


def _assigned(function: Callable[..., Values]) -> Callable[..., None]:
    """For a function that cannot write its result in place."""

    def run(xp: Any, out: Values, *inputs: Values) -> None:
        out[...] = function(xp, *inputs)

    return run


def _operator(function: Callable[..., Values]) -> Callable[..., None]:
    return _assigned(lambda _xp, *inputs: function(*inputs))


FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: _plain(name.lower()) for name in ("Abs", "Add", "Exp", "Floor", "Log", "Pow", "Reciprocal", "Sqrt")},
    **{name: _plain(name.lower()) for name in ("Cos", "Sin")},
    "And": _operator(operator.and_),
    "Copy": _operator(lambda x: x),
    "Div": _plain("divide"),
    "Equal": _operator(operator.eq),
    "Erf": _assigned(_erf),
    "Gelu": _gelu,
    "GeluTanh": _gelu_tanh,
    "Greater": _operator(operator.gt),
    "GreaterOrEqual": _operator(operator.ge),
    "Half": _assigned(lambda xp, x: xp.asarray(x, dtype=xp.float16)),
    "IsNaN": _assigned(lambda xp, x: xp.isnan(x)),
    "Less": _operator(operator.lt),
    "LessOrEqual": _operator(operator.le),
    "Not": _operator(operator.invert),
    "Or": _operator(operator.or_),
    "Tril": _assigned(lambda xp, x, diagonal: xp.tril(x, diagonal)),
    "Triu": _assigned(lambda xp, x, diagonal: xp.triu(x, diagonal)),
    "Where": _assigned(lambda xp, *inputs: xp.where(*inputs)),
    "Elu": _elu,
    "HardSigmoid": lambda xp, out, x, alpha, beta: xp.clip(x * alpha + beta, 0, 1, out=out),
    "HardSwish": lambda xp, out, x: xp.multiply(x, xp.clip(x / 6 + 0.5, 0, 1), out=out),
    "Max": _plain("maximum"),
    "Min": _plain("minimum"),
    "Mish": _mish,
    "Mul": _plain("multiply"),
    "Neg": _plain("negative"),
    "PRelu": lambda xp, out, x, slope: xp.add(xp.clip(x, None, 0) * slope, xp.clip(x, 0, None), out=out),
    "Selu": _elu,
    "Sigmoid": lambda xp, out, x: xp.reciprocal(_one_plus_exp(xp, x, -1), out=out),
    "Softplus": _softplus,
    "Softsign": lambda xp, out, x: xp.divide(x, xp.abs(x) + 1, out=out),
    "Sub": _plain("subtract"),
    "Swish": lambda xp, out, x, alpha: xp.divide(x, _one_plus_exp(xp, x, -alpha), out=out),
    "Tanh": _plain("tanh"),
}
