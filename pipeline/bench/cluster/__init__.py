"""Benchmarks of the parts that a cluster adds, against a stub engine."""
