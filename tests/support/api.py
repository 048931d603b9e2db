"""A release's names, signatures and flags as data. Run as a script, this prints them."""

import enum
import importlib
import inspect
import json

import typer.main

EXPORTING = """glulam glulam._utils glulam.builder glulam.checkpoint glulam.cli glulam.errors
glulam.functional glulam.layers glulam.layers.linear glulam.layers.mlp glulam.logger glulam.mapping
glulam.module glulam.network glulam.ops glulam.parameter glulam.quantization
glulam.quantization.functional glulam.quantization.layers glulam.quantization.mode glulam.runtime
glulam.testing""".split()  # noqa: SIM905
IN_THE_MANUAL = {
    "glulam": ["testing", "_utils", "builder", "module", "parameter", "checkpoint"],
    "glulam.checkpoint.families": ["FAMILIES", "Family"],
    "glulam.quantization.formats": ["FP8_PER_ROW", "Format", "Quantized"],
    "glulam.quantization.schemes": ["SCHEMES", "Scheme"],
}


def parameters(function):
    """Each parameter as [name, kind, the default's repr or None]."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def members(cls):
    """The public members that glulam gives a class, and the private ones that its manual names."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("glulam")]
    names = {name for base in ours for name in vars(base)}
    kept = ("__call__", "_debug_run", "_mark_output")
    return sorted(name for name in names if not name.startswith("_") or name in kept)


def describe():
    api = {}
    for path in dict.fromkeys([*EXPORTING, *IN_THE_MANUAL]):
        module = importlib.import_module(path)
        for name in [*getattr(module, "__all__", ()), *IN_THE_MANUAL.get(path, ())]:
            value = getattr(module, name)
            signed = callable(value) and not isinstance(value, enum.EnumType)
            api[f"{path}:{name}"] = parameters(value) if signed else None
            for member in members(value) if isinstance(value, type) else ():
                found = getattr(value, member)
                api[f"{path}:{name}.{member}"] = parameters(found) if callable(found) else None
    return api


def flags(app):
    commands = typer.main.get_command(app).commands
    return {name: [x for p in command.params for x in p.opts] for name, command in commands.items()}


if __name__ == "__main__":
    from glulam.cli import application

    rows = {**describe(), "flags": flags(application())}
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items()) + "\n}")
