"""Benchmarks: error and speed in one table, beside the peers that are installed."""
