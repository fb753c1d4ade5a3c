"""Benchmarks that start Ray, Redis or a whole server."""
