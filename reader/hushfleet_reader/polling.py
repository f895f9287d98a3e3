"""Asking the cloud on a fixed beat, so that its pace owes nothing to what is decrypted."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, Self, TypeVar

from hushfleet.support.errors import Error

T = TypeVar("T")


class Poller(Generic[T]):
    """Calls `fetch` at once and then on every beat, in a thread of its own, until it is stopped.

    Iterating gives each result or error in turn. They wait without limit for whoever takes them,
    since holding up a call would show the cloud how long the last one took to decrypt.
    """

    def __init__(self, fetch: Callable[[], T], beat_s: float) -> None:
        self._outcomes = queue.SimpleQueue[T | Exception | None]()
        self._stopped = threading.Event()
        threading.Thread(target=self._poll, args=(fetch, beat_s), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __iter__(self) -> Iterator[T | Error]:
        while (outcome := self._outcomes.get()) is not None:
            if isinstance(outcome, Exception) and not isinstance(outcome, Error):
                raise outcome
            yield outcome

    def stop(self) -> None:
        self._stopped.set()
        self._outcomes.put(None)

    def _poll(self, fetch: Callable[[], T], beat_s: float) -> None:
        began = time.monotonic()
        until_beat = 0.0
        while not self._stopped.wait(until_beat):
            try:
                self._outcomes.put(fetch())
            except Exception as error:
                self._outcomes.put(error)
            until_beat = beat_s - (time.monotonic() - began) % beat_s
