"""`Module`: a torch module that can also be recorded into a network."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch

from glulam.dtypes import FLOATS
from glulam.errors import ArgumentError, GlulamError
from glulam.functional.tensor import Tensor
from glulam.graph.network import current
from glulam.parameter import Parameter

__all__ = ["Module", "ModuleList"]


class Module(torch.nn.Module):
    """The base of all layers. Called on a `Tensor` it records; on a torch tensor it computes.

    Its parameters keep their class, and codes and scales their dtype, through `to`, `half`,
    `to_empty`, `load_state_dict` and pickling.
    """

    def __init__(self) -> None:
        super().__init__()
        self._network_outputs: dict[str, Tensor] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        network = current.network
        try:
            if network is None:
                return super().__call__(*args, **kwargs)
            with network._inside(self):
                return super().__call__(*args, **kwargs)
        except GlulamError as error:
            name_layer_in(error, self)
            raise

    def register_network_output(self, name: str, value: Tensor) -> None:
        """Remember an inner value, so that it can be marked as an output for debugging."""
        self._network_outputs[name] = value

    def named_network_outputs(self) -> Iterator[tuple[str, Tensor]]:
        """What this module and those inside it have registered, by dotted name."""
        for path, module in self.named_modules():
            for name, value in getattr(module, "_network_outputs", {}).items():
                yield f"{path}.{name}" if path else name, value

    def update_parameters(self, torch_module: torch.nn.Module) -> None:
        """Copy each parameter of `torch_module` to the one of its name: all of them, or none.

        Buffers, such as running statistics, are not copied; `load_state_dict` takes those too.
        """
        if not isinstance(torch_module, torch.nn.Module):
            raise ArgumentError(f"expected a torch module, not {type(torch_module).__name__}")
        mine, given = dict(self.named_parameters()), dict(torch_module.named_parameters())
        if mine.keys() != given.keys():
            raise ArgumentError(
                f"the parameters' names must be the same, but only this module has "
                f"{sorted(mine.keys() - given)}, and only the other {sorted(given.keys() - mine)}"
            )
        self._set_parameters(given)

    def _set_parameters(self, given: Mapping[str, torch.Tensor]) -> None:
        """Give each parameter a copy of the tensor of its name: all of them, or none."""
        accepted = {}
        for name, parameter in self.named_parameters():
            ours = isinstance(parameter, Parameter)
            with _naming(name):
                if given[name].is_meta or (parameter.is_meta and not ours):
                    raise ArgumentError("a parameter on the meta device has no data")
                like: Any = parameter if ours else Parameter._around(parameter.detach(), False)
                accepted[parameter] = like._accepted(given[name])
        for parameter, data in accepted.items():
            if isinstance(parameter, Parameter):
                parameter.value = data
            else:
                parameter.detach().copy_(data)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_network_outputs": {}}

    def __setattr__(self, name: str, value: Any) -> None:
        held = self.__dict__.get("_parameters", {}).get(name)
        if isinstance(held, Parameter) and not isinstance(value, torch.nn.Parameter | None):
            raise ArgumentError(f"{name} is a Parameter; give it data with {name}.value = ...")
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        old = self._parameters.get(name)
        if isinstance(old, Parameter) and param is not None:
            _keep_class(old, param)
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[..., torch.Tensor], recurse: bool = True) -> Self:
        def convert(x: torch.Tensor) -> torch.Tensor:
            return x._converted(fn) if isinstance(x, Parameter) else fn(x)

        before = dict(self._parameters)
        super()._apply(convert, recurse)
        for name, old in before.items():
            if isinstance(old, Parameter) and (new := self._parameters[name]) is not None:
                _keep_class(old, new)
        return self

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """Refuse a float16 overflow in any layer inside before the first copy is made."""
        copies = not metadata.get("assign_to_params_buffers")
        inside = self.named_parameters(remove_duplicate=False) if copies else ()
        for name, parameter in _given(inside, state_dict, prefix):
            if parameter.dtype == torch.float16 and state_dict[name].dtype in FLOATS:
                with _naming(name):
                    parameter._accepted(state_dict[name])
        for name, parameter in _given(self._parameters.items(), state_dict, prefix):
            with _naming(name):
                state_dict[name] = parameter._prepare_for(state_dict[name])
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)


def _given(
    parameters: Iterable[tuple[str, Any]], state_dict: Any, prefix: str
) -> Iterator[tuple[str, Parameter]]:
    """Our parameters that `state_dict` has data of the right shape for, by their keys in it."""
    for name, parameter in parameters:
        shape = getattr(state_dict.get(prefix + name), "shape", None)
        if isinstance(parameter, Parameter) and shape == parameter.shape:
            yield prefix + name, parameter


@contextmanager
def _naming(parameter: str) -> Iterator[None]:
    try:
        yield
    except GlulamError as error:
        error.layer = parameter
        raise


def name_layer_in(error: GlulamError, outer: torch.nn.Module) -> None:
    """Give `error` the path in `outer` of the innermost layer, ours or torch's, that it passed."""
    paths = {id(module): path for path, module in outer.named_modules(prefix=type(outer).__name__)}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        layer = frame.f_code.co_name in ("__call__", "_call_impl") and frame.f_locals.get("self")
        if id(layer) in paths:
            error.raised_in, error.layer = layer, paths[id(layer)]


def _keep_class(old: Parameter, new: torch.nn.Parameter) -> None:
    """Make `new` the kind of parameter that `old` is: a stock one would ignore `.value = ...`."""
    if not isinstance(new, type(old)):
        new.__class__ = type(old)
        new.__dict__.update(old.__dict__, verified=False)


class ModuleList(Module, torch.nn.ModuleList):
    """A list of modules."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.extend(modules or [])
