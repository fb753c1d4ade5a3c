"""Learns from logged requests."""
