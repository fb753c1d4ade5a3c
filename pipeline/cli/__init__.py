"""Parses the command line into a config, and runs the command."""

from pipeline.cli.entrypoint import main

__all__ = ["main"]
