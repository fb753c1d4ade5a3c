"""Reads requests from logs, and sends them to a server."""
