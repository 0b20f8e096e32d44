"""Speeds up the interpreter for the whole of a run that collects this folder."""

from dataclasses import replace


def pytest_configure(config):
    """Triton checks each int32 sum and product for overflow, and then ignores what it finds."""
    if config.getoption("on") == "triton":
        from triton.runtime.interpreter import interpreter_builder as builder

        builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
