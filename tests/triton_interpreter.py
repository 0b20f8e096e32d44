"""Takes from Triton's interpreter the work that changes no result, which is most of its time."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    patch_once_a_launch()
    remember_numpy_dtypes()
    # Each integer operation is redone in 64 bits for an assertion that only `debug` turns on.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def patch_once_a_launch():
    """Triton redoes its patching of the language at every call of a helper."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def remember_numpy_dtypes():
    """Triton builds its whole table of dtypes for every value."""
    find, known = interpreter._get_np_dtype, {}

    def recall(dtype):
        name = dtype.scalar.name
        if name not in known:
            known[name] = find(dtype)
        return known[name]

    interpreter._get_np_dtype = recall
