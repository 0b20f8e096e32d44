"""Runs tests/simulated in a process of its own."""

from simulated_runs import run_pytest


def test_on_the_simulated_device():
    run_pytest("tests/simulated")
