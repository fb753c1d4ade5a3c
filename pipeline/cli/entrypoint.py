"""The `draftloop` command: reads the arguments, and calls `run` in pipeline/commands/COMMAND.py.

Each library is imported only when a command needs it, so that a mistake is reported at once.
"""

import importlib
import logging
import os
import signal
import sys
import textwrap
from types import ModuleType

from conf.errors import UserError
from pipeline.cli import flags

USAGE = """\
usage: draftloop COMMAND [KEY=VALUE ...]

  serve   MODEL --port 8000 home=DIR         serve, and learn from the traffic
          upstream=URL out=DIR format=NAME   pass the traffic to another server, and export for it
  forecast MODEL traffic=FILE                what speculation would gain, from a log with replies
  demo                                       the loop on a built-in workload, before and after
  learn   traffic=FILE limit=N home=DIR      learn from a request log, for a later serve
          follow=true out=DIR                keep reading it, and export each champion
  bench   learn=FILE eval=FILE out=FILE      plain, cold and learned, side by side
          methods=all                        rank the published methods on that traffic
          --multirun KEY=A,B ...             once for each combination, into one MLflow experiment
  drafters list | rollback | pin | unpin     the drafter's versions, on a running server too
  drafters curves                            MLflow, open on the training curves
  drafters export out=DIR format=NAME        the best drafter for llama.cpp, vllm or sglang
  drafters import from_home=DIR model=MODEL  a drafter that another precision of MODEL learned
  config                                     print every key with the value it would have

MODEL, or model=, is a hub name, a folder, FILE.gguf or REPO:Q4_K_M
(default: HuggingFaceTB/SmolLM2-360M-Instruct).
method=osd or method=omnidraft, with draft.model=NAME, drafts with a small model.
tensor_parallel=N splits the model, and placement=node8 or placement=cluster runs replicas.
home holds all that is learned (default: under ~/.local/share/draftloop).

Any key is also a flag (--draft.max-rows 8), and --config FILE.yaml reads many.
These of vLLM's flags are understood (docs/configuration.md has the details):
"""
COMMANDS = ("serve", "demo", "forecast", "learn", "bench", "drafters", "config")
DRAFTERS_ACTIONS = ("list", "rollback", "pin", "unpin", "export", "import", "curves")
SWEEP_FLAGS = ("--multirun", "-m")


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or "-h" in arguments or "--help" in arguments:
        _print_usage()
        sys.exit(0 if arguments else 2)
    if arguments[0] in ("-v", "--version"):
        from importlib.metadata import version

        print(f"draftloop {version('draftloop')}")
        return
    _configure_process()
    try:
        run_command(arguments[0], arguments[1:])
    except UserError as error:
        sys.exit(f"draftloop: {error}")
    except KeyboardInterrupt:
        print("draftloop: interrupted", file=sys.stderr)
        sys.exit(130)


def run_command(command: str, arguments: list[str]) -> None:
    """Run one command in this process. A mistake raises `UserError`."""
    if command not in COMMANDS:
        raise UserError(f"unknown command {command!r}; use one of {', '.join(COMMANDS)}")
    action = None
    if command == "drafters":
        if not arguments or arguments[0] not in DRAFTERS_ACTIONS:
            actions = ", ".join(DRAFTERS_ACTIONS)
            raise UserError(f"drafters needs one of {actions}, before any KEY=VALUE")
        action, *arguments = arguments
    from conf import logs
    from pipeline.cli.config import DEFAULTS, describe, load_config

    is_sweep = any(word in SWEEP_FLAGS for word in arguments)
    overrides = flags.overrides([word for word in arguments if word not in SWEEP_FLAGS], DEFAULTS)
    if is_sweep:
        if command != "bench":
            raise UserError("--multirun sweeps only bench")
        _command_module("sweep").run(overrides)
        return
    config = load_config(overrides)
    logs.configure_command(config.log, is_server=command == "serve")
    if command == "config":
        print(describe(config), end="")
    elif action:
        _command_module(command).run(config, action)
    else:
        _command_module(command).run(config)


def _command_module(name: str) -> ModuleType:
    return importlib.import_module(f"pipeline.commands.{name}")


def _print_usage() -> None:
    lines = textwrap.wrap(" ".join(flags.vllm_flags()), 90, break_on_hyphens=False)
    print(USAGE + "\n".join(f"  {line}" for line in lines))


def _configure_process() -> None:
    """Quieten the libraries, show our own log, and treat SIGTERM as Ctrl-C."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
