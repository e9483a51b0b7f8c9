"""A thread that does one piece of work again whenever it is woken."""

import logging
import threading
import time
from collections.abc import Callable

from protodiff_jax.errors import UserError

# Work that repeats by itself rests this many times as long as it took.
_REST = 20

logger = logging.getLogger(__name__)


class Worker:
    """Calls `work` when woken, and then `changed`.

    With a `period` in seconds it also wakes by itself, and `changed` is called only if `work`
    returns True or fails.

    Attributes:
      problem: why the latest call failed, if it did.
    """

    def __init__(
        self, work: Callable[[], object], changed: Callable[[], None], period: float | None = None
    ) -> None:
        self.problem = ""
        self._work, self._changed, self._period = work, changed, period
        self._woken, self._stopped = threading.Event(), False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Asks for a call that starts after now."""
        self._woken.set()

    def stop(self) -> None:
        """Waits for the call that is running, and makes no more."""
        self._stopped = True
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        took = 0.0
        while True:
            self._woken.wait(self._period and max(self._period, _REST * took))
            self._woken.clear()
            if self._stopped:
                return
            started, earlier = time.monotonic(), self.problem
            try:
                found, self.problem = self._work(), ""
            except Exception as error:
                found, self.problem = False, explain(error)
            took = 0.0 if found else time.monotonic() - started
            if found or self.problem != earlier or self._period is None:
                self._changed()


def explain(error: Exception) -> str:
    """What the page says of an error. One that is our own fault is also logged in full."""
    if isinstance(error, UserError | OSError):
        return str(error)
    logger.error("An unexpected error. The labels are safe.", exc_info=error)
    return f"An unexpected error: {error!r}. The labels are safe."
