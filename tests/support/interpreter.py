"""Spares Triton's interpreter two kinds of work that change no result, and take half its time."""

import dataclasses


def drop_idle_work():
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):  # these are its internals
        return

    # It repeats integer arithmetic in 64 bits, for an assertion that it makes only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It swaps its own functions into the language at a launch, and again at each call in a kernel.
    swap, launch, swapped = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def swap_once(function):
        modules = frozenset(x for x in function.__globals__.values() if x is tl or x is tl.core)
        if modules in swapped:
            return None
        swapped.add(modules)
        return swap(function)

    def launch_afresh(self, *arguments, **options):
        swapped.clear()
        try:
            return launch(self, *arguments, **options)
        finally:
            swapped.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = swap_once, launch_afresh
