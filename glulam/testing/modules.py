"""`check_module`: a layer's unit test, on every backend, in one call."""

from __future__ import annotations

import copy
import importlib
import math
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from glulam import logger
from glulam.backends.choice import tensorrt_runs
from glulam.backends.tensorrt import api
from glulam.builder import build
from glulam.dtypes import FLOATS, FP8, as_tensor
from glulam.errors import ArgumentError, installed
from glulam.quantization.schemes import Scheme
from glulam.testing.causes import variants
from glulam.testing.compare import ROUNDING, SAME_SCHEME, Error, fault, limit_for, measure
from glulam.testing.ties import nearest, other_choices


def check_module(
    module: torch.nn.Module,
    x: torch.Tensor,
    reference: Any = None,
    *,
    backends: Iterable[str] | None = None,
) -> dict[str, torch.Tensor]:
    """Build `module` on each backend, run it on `x`, and fail unless it agrees with `reference`.

    `reference` is the float result, or a function or torch module that gives it for `x` in
    float64. By default it is `module` itself in float64. A quantized module must also agree, more
    closely, with its own eager result. `backends` are by default all that work here; with no GPU a
    TensorRT engine is built and not run. Returns the result of each backend that ran.

    A token with a near tie in a router may have the result of either choice, with a warning.
    """
    __tracebackhide__ = True
    if isinstance(x, tuple) and any(isinstance(each, torch.Tensor) and each.dim() for each in x):
        raise ArgumentError(
            "check_module takes one input; for several, use build(module, example=inputs) and "
            "assert_close"
        )
    x, schemes = as_tensor(x), _schemes(module)
    names = [backends] if isinstance(backends, str) else backends
    names = list(_available(x.dtype, schemes) if names is None else names)
    if not names:
        raise ArgumentError("check_module needs at least one backend")
    results = dict(_run(module, x, names))
    checks = []
    if reference is not None:
        checks.append(("the reference", _evaluate(reference, x), False))
    if reference is None or schemes:
        own = _own_result(module, x)
        if own is None and reference is None:
            raise ArgumentError(
                f"{type(module).__name__} does not run on a float64 torch tensor; pass a reference"
            )
        if own is not None or "torch" in results:
            checks.append(("its own result", results["torch"] if own is None else own, True))
    ties = _effects_of_ties(module, x, max(_limit(name, {x.dtype}, set(), True) for name in names))
    for what, expected, same_scheme in checks:
        for backend, y in results.items():
            limit = _limit(backend, {x.dtype, y.dtype}, schemes, same_scheme)
            if not (found := fault(y, expected, limit)):
                continue
            title = f"{type(module).__name__} on the {backend} backend differs from {what}"
            if ties and y.shape == expected.shape == ties[0].shape:
                decided, tokens = nearest(y, expected, ties)
                if not fault(y, decided, limit):
                    logger.warning("%s only by near ties in a router, at tokens %s", title, tokens)
                    continue
                found += "\nnear ties in a router do not explain it"
            lines = "\n".join([found, *_causes(module, x, y, expected, limit)])
            raise AssertionError(f"{title}:\n{textwrap.indent(lines, '  ')}")
    return results


def _linears(module: torch.nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if hasattr(layer, "quantize_")]


def _schemes(module: torch.nn.Module) -> set[Scheme]:
    return {linear.scheme for linear in _linears(module) if getattr(linear, "scheme", None)}


def _available(dtype: torch.dtype, schemes: set[Scheme]) -> Iterator[str]:
    gpu = torch.cuda.is_available()
    yield "torch"
    if installed("triton"):
        if not importlib.import_module("glulam.kernels.target").runs_on_cpu():
            if gpu:
                yield "triton"
        elif dtype != torch.bfloat16 and all(s.weight.dtype != FP8 for s in schemes):
            yield "triton"  # the interpreter rounds bfloat16 and FP8 wrongly
    dtypes = dtype, *(scheme.weight.dtype for scheme in schemes)
    if tensorrt_runs(dtypes) if gpu else api.installed_name() and api.is_rtx():
        yield "tensorrt"


def _run(
    module: torch.nn.Module, x: torch.Tensor, backends: list[str]
) -> Iterator[tuple[str, torch.Tensor]]:
    tokens = max(1, math.prod(x.shape[:-1]))
    for backend in backends:  # with no data, `build` leaves the check and its diagnosis to us
        engine = build(module, tokens, backend, example=x.to("meta"), opt_tokens=tokens)
        if engine.backend != "tensorrt" or torch.cuda.is_available():
            yield engine.backend, engine(x.to(engine.device or x.device)).to(x.device)


def _evaluate(reference: Any, x: torch.Tensor) -> torch.Tensor:
    if isinstance(reference, torch.nn.Module):
        reference = copy.deepcopy(reference).to(x.device).double().eval()
    if callable(reference):
        with torch.no_grad():
            reference = reference(x.double() if x.dtype in FLOATS else x)
    return as_tensor(reference)


def _own_result(module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor | None:
    """None for a module that only records, as one with `Tensor.cast` or raw TensorRT layers."""
    try:
        return _evaluate(module, x)
    except (ArgumentError, AttributeError, RuntimeError, TypeError) as error:
        logger.info("%s has no eager float64 result: %s", type(module).__name__, error)
        return None


def _effects_of_ties(module: torch.nn.Module, x: torch.Tensor, limit: Error) -> list[torch.Tensor]:
    """Found before any comparison, as a divided module runs only if all of its ranks do."""
    others = [_own_result(variant, x) for variant in other_choices(module, limit.rms)]
    own = _own_result(module, x) if others else None
    return [other - own for other in others if other is not None and own is not None]


def _limit(backend: str, dtypes: set[torch.dtype], schemes: set[Scheme], own: bool) -> Error:
    """The limit against the float reference, or against the module's `own` quantized result."""
    if backend == "tensorrt" and api.rounds_float32():
        dtypes = dtypes | {torch.float16}  # TF32 has the mantissa of float16
    limits = [ROUNDING[dtype] for dtype in dtypes if dtype in ROUNDING]
    if own:
        limits += [SAME_SCHEME for scheme in schemes if scheme.activation]
        limits += [ROUNDING[torch.float32]]  # codes are multiplied in float32
    else:
        limits += [limit_for(torch.float32, scheme) for scheme in schemes]
    return max(limits, default=Error(0.0, 0.0))


def _causes(
    module: torch.nn.Module, x: torch.Tensor, y: torch.Tensor, expected: torch.Tensor, limit: Error
) -> list[str]:
    """The mistakes that turn the module's own result into whichever side differs from it."""
    if any(getattr(linear, "tp_size", 1) > 1 for linear in _linears(module)):
        return []  # running it again would wait for ranks that may not have failed
    own = _own_result(module, x)
    if own is None or not own.shape == y.shape == expected.shape:
        return []
    odd = expected if fault(own, expected, limit) else y
    near = Error(min(limit.rms, measure(own, odd).rms / 2), limit.maximum)
    tried = ((cause, _evaluate(variant, x)) for cause, variant in variants(module))
    return [cause for cause, result in tried if measure(result, odd).within(near)]
