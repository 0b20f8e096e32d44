"""Runs tests/simulated/gpu in a process of its own."""

from simulated_runs import run_pytest


def test_triton_on_the_simulated_device():
    run_pytest("tests/simulated/gpu", "--on", "triton")
