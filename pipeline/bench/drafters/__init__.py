"""Benchmarks of trained drafters, on the target's recorded replies."""
