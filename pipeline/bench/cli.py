"""The command line of the benchmarks that run with `python -m`."""

import argparse
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from conf.errors import UserError
from conf.schema import Config

SETTING = re.compile(r"[a-z_.]+=")


class Arguments(NamedTuple):
    options: argparse.Namespace
    settings: list[str]  # KEY=VALUE
    config: Config  # what those settings compose


class BenchmarkParser(argparse.ArgumentParser):
    def __init__(self, docstring: str | None) -> None:
        super().__init__(
            description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
        )

    def parse_with_config(
        self, argv: Sequence[str] | None, defaults: Sequence[str] = ()
    ) -> Arguments:
        """Parse the declared arguments, and any settings among them, which override `defaults`."""
        from pipeline.cli.config import load_config  # engine/step.py must run without Hydra

        self.epilog = "Any KEY=VALUE sets a config key, such as model=NAME."
        words = sys.argv[1:] if argv is None else argv
        options = self.parse_args([word for word in words if not SETTING.match(word)])
        settings = [*defaults, *filter(SETTING.match, words)]
        try:
            return Arguments(options, settings, load_config(settings))
        except UserError as error:
            self.error(str(error))


def at_least(minimum: int) -> Callable[[str], int]:
    """Make an argument type for whole numbers from `minimum` up."""

    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {minimum} up")
        return int(text)

    return whole_number


def positive_number(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or float(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def comma_separated(text: str) -> list[str]:
    return text.split(",")


def run_as_script(main: Callable[[], None]) -> None:
    """Run a benchmark so that a user's mistake prints one line, and SIGTERM lets it clean up."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
