"""Sets up the log of a command, and of the actors, whose lines the command writes."""

import json
import logging
from datetime import UTC, datetime

from conf.schema import LogConfig

PACKAGES = ("pipeline", "actors", "training", "serving", "datastore", "conf")
LINE_FORMAT = "%(asctime)s %(levelname)s %(message)s"


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(
            {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
                "level": record.levelname.lower(),
                "logger": record.name,
                "message": super().format(record),  # with any traceback
            }
        )


def configure_command(config: LogConfig, *, is_server: bool) -> None:
    """Apply the config to the root's handlers.

    Only a server's lines carry their time. Other commands report on learning themselves, so at the
    level `info` they leave out the lower layers' lines.
    """
    level = logging.getLevelNamesMapping()[config.level.upper()]
    is_quiet = level == logging.INFO and not is_server
    for package in PACKAGES:
        own_level = logging.WARNING if is_quiet and package != "pipeline" else level
        logging.getLogger(package).setLevel(own_level)
    logging.root.setLevel(max(level, logging.WARNING))
    text = logging.Formatter(LINE_FORMAT if is_server else "%(message)s", "%Y-%m-%d %H:%M:%S")
    for handler in logging.root.handlers:
        handler.setFormatter(JsonFormatter() if config.format == "json" else text)


def configure_actor() -> None:
    """Write every line as JSON on stderr, which Ray takes to the command's `relay`."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.DEBUG)


def relay(line: str) -> None:
    """Log a line that an actor has written. One that is not from its log counts as a warning."""
    try:
        fields = json.loads(line)
        level = logging.getLevelNamesMapping()[fields["level"].upper()]
        logging.getLogger(fields["logger"]).log(level, "%s", fields["message"])
    except (ValueError, KeyError, TypeError, AttributeError):
        logging.getLogger("actors").warning("%s", line)
