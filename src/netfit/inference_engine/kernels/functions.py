"""Elementwise functions. Each takes the array library, the result, the inputs and then its parameters.

The result may be one of the inputs, so none is written before the inputs have been read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from netfit.inference_engine.kernels.arrays import Values

_LARGE = 20.0
"""Past this, exp(x) + 1 equals exp(x) in float32."""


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


FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: _plain(name.lower()) for name in ("Abs", "Add", "Exp", "Floor", "Log", "Pow", "Reciprocal", "Sqrt")},
    "Div": _plain("divide"),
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
