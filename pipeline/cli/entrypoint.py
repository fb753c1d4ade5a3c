"""The `draftloop` command. Imports wait until a command needs them, so mistakes show at once."""

import importlib
import logging
import os
import signal
import sys
import textwrap
from importlib.metadata import version

from conf.errors import UserError
from pipeline.cli import flags

USAGE = """\
usage: draftloop COMMAND [KEY=VALUE ...]

  serve   MODEL --port 8000 home=DIR         serve, and learn from the traffic
  demo                                       the loop on a built-in workload, before and after
  learn   traffic=FILE limit=N home=DIR      learn from a request log, for a later serve
          follow=true out=DIR                keep reading it, and export each champion
  bench   learn=FILE eval=FILE out=FILE      plain, cold and learned, side by side
          methods=all                        rank the published methods on that traffic
          --multirun KEY=A,B ...             once for each combination, into one MLflow experiment
  drafters list | rollback | pin | unpin     the drafter's versions, on a running server too
  drafters export out=DIR                    the drafter, for vLLM or SGLang
  config                                     print every key with the value it would have

MODEL, or model=, is a hub name or a folder (default: HuggingFaceTB/SmolLM2-360M-Instruct).
method=osd or method=omnidraft, with draft.model=NAME, drafts with a small model.
tensor_parallel=N splits the model, and placement=node8 or placement=cluster runs replicas.
home holds all that is learned (default: under ~/.local/share/draftloop).

Any key is also a flag (--draft.max-rows 8), and --config FILE.yaml reads many.
These of vLLM's flags are understood (docs/configuration.md has the details):
"""
COMMANDS = ("serve", "demo", "learn", "bench", "drafters", "config")
SWEEP = ("--multirun", "-m")
DRAFTERS = ("list", "rollback", "pin", "unpin", "export")


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or {"-h", "--help"} & set(arguments):
        listed = textwrap.wrap(flags.listed(), 90, break_on_hyphens=False)
        print(USAGE + "\n".join(f"  {line}" for line in listed))
        sys.exit(0 if arguments else 2)
    if arguments[0] in ("-v", "--version"):
        print(f"draftloop {version('draftloop')}")
        return
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(arguments[0], arguments[1:])
    except UserError as error:
        sys.exit(f"draftloop: {error}")
    except KeyboardInterrupt:
        print("draftloop: interrupted", file=sys.stderr)
        sys.exit(130)


def _run(command: str, overrides: list[str]) -> None:
    if command not in COMMANDS:
        raise UserError(f"unknown command {command!r}; use one of {', '.join(COMMANDS)}")
    action = overrides[:1] if command == "drafters" else []
    if command == "drafters" and not set(action) & set(DRAFTERS):
        raise UserError(f"drafters needs one of {', '.join(DRAFTERS)}, before any KEY=VALUE")
    from pipeline.cli.config import DEFAULTS, describe, load_config

    typed = [word for word in overrides[len(action) :] if word not in SWEEP]
    settings = flags.overrides(typed, DEFAULTS)
    if set(SWEEP) & set(overrides):
        if command != "bench":
            raise UserError("--multirun sweeps only bench")
        importlib.import_module("pipeline.commands.sweep").run(settings)
        return
    config = load_config(settings)
    if command == "config":
        print(describe(config), end="")
    else:
        importlib.import_module(f"pipeline.commands.{command}").run(config, *action)
