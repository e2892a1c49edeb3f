"""Loads, a mock engine and meters, for `tokenbooth bench` and the benchmarks in a clone."""
