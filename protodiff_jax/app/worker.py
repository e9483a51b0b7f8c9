"""A thread that does one piece of work again whenever it is woken."""

import logging
import threading
import time
from collections.abc import Callable

from protodiff_jax.errors import UserError

logger = logging.getLogger(__name__)


class Worker:
    """Calls `work` when woken, and then `changed`.

    Args:
      period: it also wakes by itself after so many seconds. Then `changed` is called only if
        `work` returns True, or its problem changes.
      rest: after each call it rests this many times as long, to leave the processor to the others.

    Attributes:
      problem: why the latest call failed, if it did.
    """

    def __init__(
        self,
        work: Callable[[], object],
        changed: Callable[[], None],
        period: float | None = None,
        rest: float = 0.0,
    ) -> None:
        self.problem = ""
        self._work, self._changed, self._period, self._rest = work, changed, period, rest
        self._woken, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Asks for a call that starts after now."""
        self._woken.set()

    def stop(self) -> None:
        """Waits for the call that is running, and makes no more."""
        self._stopped.set()
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        while True:
            self._woken.wait(self._period)
            self._woken.clear()
            if self._stopped.is_set():
                return
            started, earlier = time.thread_time(), self.problem
            try:
                found, self.problem = self._work(), ""
            except Exception as error:
                found, self.problem = False, explain(error)
            if found or self.problem != earlier or self._period is None:
                self._changed()
            self._stopped.wait(self._rest * (time.thread_time() - started))


def explain(error: Exception) -> str:
    """What the page says of an error. One that is our own fault is also logged in full."""
    if isinstance(error, UserError | OSError):
        return str(error)
    logger.error("An unexpected error. The labels are safe.", exc_info=error)
    return f"An unexpected error: {error!r}. The labels are safe."
