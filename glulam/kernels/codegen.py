"""A formula as a Triton function, which a kernel takes as a constexpr argument."""

from __future__ import annotations

import functools
import hashlib
import linecache
import math
from typing import Any

import triton
import triton.language as tl

from glulam.formula.tracing import EXTRAS, Formula, Operand


@triton.jit
def _exp(x):
    """Two instructions where tl.exp takes five, as a subnormal result becomes zero."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _sigmoid(x):
    """A squared reciprocal root takes two instructions, where a division takes six."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def _tanh(x):
    """Near zero the closed form cancels, so the series takes over."""
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 0.0625, series, 1.0 - 2.0 / (_exp(2.0 * x) + 1.0))


@triton.jit
def _erf(x):
    """Half the instructions of tl.erf, with which a matmul's last step spills its registers.

    The polynomial is a minimax fit of log2(erfc), within 2e-8. Near zero the series takes over.
    """
    t = tl.abs(x)
    p = -7.74632743e-4 + t * (-1.48943965e-3 + t * (4.45507006e-4 + t * -4.53585173e-5))
    p = t * (-1.62790859 + t * (-0.918416393 + t * (-0.148481616 + t * (2.82536836e-2 + t * p))))
    far = 1.0 - tl.exp2(p)
    return tl.where(t < 0.0625, x * (1.12837917 - 0.3756856 * x * x), tl.where(x < 0, -far, far))


@triton.jit
def _log1p(x):
    """The ratio undoes what rounding took from 1 + x."""
    u = 1.0 + x
    return tl.where(u == 1.0, x, tl.log(u) * tl.where(u > 2.0, 1.0, x / (u - 1.0)))


_KEEP_NAN = "propagate_nan=tl.PropagateNan.ALL"
_TEMPLATES = {
    **{name: f"tl.{name}({{}})" for name in ("abs", "log", "sqrt", *EXTRAS)},
    **{name: f"_{name}({{}})" for name in ("erf", "exp", "log1p", "sigmoid", "tanh")},
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "neg": "-{}",
    "relu": f"tl.maximum({{}}, 0.0, {_KEEP_NAN})",
    "clamp_min": f"tl.maximum({{}}, {{}}, {_KEEP_NAN})",
    "clamp_max": f"tl.minimum({{}}, {{}}, {_KEEP_NAN})",
    "where": "tl.where({}, {}, {})",
    "round_float16": "{}.to(tl.float16).to(tl.float32)",
    "round_bfloat16": "{}.to(tl.bfloat16).to(tl.float32)",
}


def _spell(operand: Operand) -> str:
    if type(operand) is int:
        return f"v{operand}"
    return f"({float(operand)!r})" if math.isfinite(operand) else f"float('{float(operand)}')"


@functools.cache
def jit_formula(formula: Formula) -> Any:
    """A function of `formula.arity` float32 tensors that returns its result, or a tuple of them.

    The source holds only the templates above, positions and numbers: never text from a file.
    """
    lines = [
        f"    v{position} = {_TEMPLATES[op].format(*map(_spell, operands))}\n"
        for position, (op, operands) in enumerate(formula.steps, formula.arity)
    ]
    lines.append(f"    return {', '.join(map(_spell, formula.results))}\n")
    parameters = ", ".join(map(_spell, range(formula.arity)))
    name = "formula_" + hashlib.sha256("".join([parameters, *lines]).encode()).hexdigest()[:16]
    lines.insert(0, f"def {name}({parameters}):\n")
    source, filename = "".join(lines), f"<{name}>"
    linecache.cache[filename] = (len(source), None, lines, filename)  # Triton reads the source
    scope = dict(globals())
    exec(compile(source, filename, "exec", dont_inherit=True), scope)
    return triton.jit(scope[name])
