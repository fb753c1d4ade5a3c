"""Benchmarks, all on harness.py.

servers/ and methods/ are `draftloop bench`. The modules of engine/, drafters/ and system/ each
measure one thing, and run with `python -m`.
"""
