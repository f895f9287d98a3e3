"""Logging for long-running processes. Nothing logged in the cloud may depend on a reading."""

import logging


def start() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    for package in ("hushfleet", "hushfleet_edge", "hushfleet_cloud"):
        logging.getLogger(package).setLevel(logging.INFO)
    # Flower resets its logger's level when it is imported, but leaves filters alone.
    logging.getLogger("flwr").addFilter(lambda record: record.levelno >= logging.WARNING)
