"""Makes Ctrl-C stop a command, wherever it lands."""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from importlib.machinery import ExtensionFileLoader
from types import FrameType

_REPEAT_SECONDS = 0.05
_LOADING = (ExtensionFileLoader.create_module.__code__, ExtensionFileLoader.exec_module.__code__)


@contextlib.contextmanager
def insistent_interrupts() -> Iterator[None]:
    """Repeats a `KeyboardInterrupt` until it has left the block.

    Python drops one that is raised in a callback of the garbage collector or of `import`. A
    compiled module can crash if it gets one as it loads, so that is waited for.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    asked, left, main = threading.Event(), threading.Event(), threading.get_ident()

    def repeat() -> None:
        while not left.wait(_REPEAT_SECONDS):
            if signal.getsignal(signal.SIGINT) is interrupt:
                signal.pthread_kill(main, signal.SIGINT)  # So that it ends a wait too.

    def interrupt(_: int, frame: FrameType | None) -> None:
        if not asked.is_set():
            asked.set()
            repeater.start()
            sys.unraisablehook = lambda _: None  # It would print each one that is dropped.
        cleaning_up = left.is_set() or isinstance(sys.exception(), KeyboardInterrupt)
        loading = any(caller.f_code in _LOADING for caller, _ in traceback.walk_stack(frame))
        if not cleaning_up and not loading:
            raise KeyboardInterrupt

    repeater, hook = threading.Thread(target=repeat, daemon=True), sys.unraisablehook
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception:
        if not asked.is_set():
            raise
    finally:
        left.set()
        if repeater.is_alive():
            repeater.join()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if asked.is_set():  # Otherwise a hook that the command has set is still needed.
            sys.unraisablehook = hook
    if asked.is_set():
        raise KeyboardInterrupt
