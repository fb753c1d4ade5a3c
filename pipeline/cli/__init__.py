"""Parsing the command line into a config."""

from pipeline.cli.entrypoint import main

__all__ = ["main"]
