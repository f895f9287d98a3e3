"""Handing stored records to worker processes. SEAL holds the GIL, so threads would not do."""

import asyncio
import logging
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from hushfleet import processes
from hushfleet.access.bundles import CloudBundle
from hushfleet_cloud import worker
from hushfleet_cloud.store import Store

ATTEMPTS = 3

log = logging.getLogger(__name__)


class Pool:
    def __init__(self, bundle: CloudBundle, store: Store) -> None:
        self._bundle, self._store = bundle, store
        self._waiting: asyncio.Queue[int] = asyncio.Queue()
        for number in store.unanswered():
            self.add(number)

    def add(self, number: int) -> None:
        self._waiting.put_nowait(number)

    async def work(self) -> None:
        """Keep one worker busy. It has its own executor, so its death touches no other."""
        executor = self._executor()
        try:
            while True:
                number = await self._waiting.get()
                for _ in range(ATTEMPTS):
                    try:
                        await asyncio.wrap_future(executor.submit(worker.answer, number))
                        break
                    except BrokenProcessPool:
                        log.warning("a worker died on record %d", number)
                        executor = self._executor()
                    except Exception:
                        log.exception("record %d stays waiting until the next start", number)
                        break
                else:
                    await asyncio.to_thread(self._store.add_result, number, 0, "it kills workers")
        finally:
            executor.shutdown(cancel_futures=True)

    def _executor(self) -> ProcessPoolExecutor:
        arguments = self._bundle.to_bytes(), self._store.path.parent
        return ProcessPoolExecutor(1, processes.CONTEXT, worker.start, arguments)
