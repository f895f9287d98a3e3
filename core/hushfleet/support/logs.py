"""Logging for long-running processes. Nothing logged in the cloud may depend on a reading."""

import json
import logging
from datetime import UTC, datetime


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        return json.dumps(fields | {"message": super().format(record)})


def start(*, structured: bool = False) -> None:
    """Log to standard error, as text or as JSON lines. Only a command may call this."""
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    handler.setFormatter(_JsonLines() if structured else plain)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    for package in ("hushfleet", "hushfleet_edge", "hushfleet_cloud"):
        logging.getLogger(package).setLevel(logging.INFO)
    # Flower resets its logger's level when it is imported, but leaves filters alone.
    logging.getLogger("flwr").addFilter(lambda record: record.levelno >= logging.WARNING)


def first_line(error: BaseException) -> str:
    """Return an error's cause, without the statement or the advice that a library adds."""
    return str(error).partition("\n")[0]
