"""Benchmarks of the engine alone, in this process."""
