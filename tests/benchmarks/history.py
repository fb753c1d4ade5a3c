"""The command of release 0.1."""

from pipeline.bench.cli import run_as_script
from pipeline.bench.engine.history import main

if __name__ == "__main__":
    run_as_script(main)
