"""Tensor parallelism: collectives, running a call on every rank, and sharding."""
