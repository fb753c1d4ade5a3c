"""Scheduling, the cache, verification and tuning."""
