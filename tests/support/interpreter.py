"""Spares Triton's interpreter work that changes no result, and takes most of its time."""

import dataclasses
import functools


@functools.cache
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

    @functools.cache
    def modules_of(function):
        return frozenset(x for x in function.__globals__.values() if x is tl or x is tl.core)

    def swap_once(function):
        if (modules := modules_of(function)) in swapped:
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
    remember_types(tl, interpreter)


def remember_types(tl, interpreter):
    """It works out the same few types and shapes for every value. Now it does so once for each."""
    new_block, new_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_dtype, blocks, tensors, dtypes = interpreter._get_np_dtype, {}, {}, {}

    def block(self, element_ty, shape):
        sizes = [n.value if type(n) is tl.constexpr else n for n in shape]
        if not isinstance(shape, list | tl.tuple) or any(type(n) is not int for n in sizes):
            new_block(self, element_ty, shape)
        elif (key := (element_ty.name, *sizes)) in blocks:
            vars(self).update(blocks[key], element_ty=element_ty)
        else:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, dtype
