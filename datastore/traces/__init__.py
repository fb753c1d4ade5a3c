"""Traces, acceptance statistics and features of finished requests."""
