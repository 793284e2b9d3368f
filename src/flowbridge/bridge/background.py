"""An event loop on a daemon thread. Unlike anyio's portal, it lets a forked child exit."""

import asyncio
from concurrent.futures import Future
from functools import cache
from threading import Lock, Thread


class BackgroundLoop:
    """It runs while any `with` block is open."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._users = 0

    def __enter__(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if not self._users:
                ready: Future[asyncio.Future[None]] = Future()
                self._thread = Thread(
                    target=asyncio.run, args=[_serve(ready)], name="flowbridge", daemon=True
                )
                self._thread.start()
                self._end = ready.result()
            self._users += 1
            return self._end.get_loop()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._end.get_loop().call_soon_threadsafe(self._end.set_result, None)
                self._thread.join()


async def _serve(ready: Future[asyncio.Future[None]]) -> None:
    end = asyncio.get_running_loop().create_future()
    ready.set_result(end)
    await end


@cache
def background_loop(process: int) -> BackgroundLoop:
    """One loop serves all the bridges of a process, so that they can share a memory broker."""
    return BackgroundLoop()
