"""Following a build, and letting Ctrl-C cancel it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

# Called with the builder's current phase, and how many of its top-level steps are done out of how many.
OnProgress: TypeAlias = Callable[[str, int, int], None]


@contextlib.contextmanager
def monitor(trt: Any, on_progress: OnProgress | None) -> Iterator[Any]:
    """An `IProgressMonitor` that stops the build at its next step after Ctrl-C, or after `on_progress` raises.

    TensorRT swallows exceptions from its callbacks, so they are kept, and raised when the block ends.
    """
    stops: list[BaseException] = []

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        outermost, done, total = "", 0, 1

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            if parent is None:
                self.outermost, self.done, self.total = phase, 0, steps
            try:
                if on_progress is not None:
                    on_progress(phase, self.done, self.total)
            except BaseException as error:
                stops.append(error)

        def step_complete(self, phase: str, step: int) -> bool:
            if phase == self.outermost:
                self.done = step + 1
            return not stops

        def phase_finish(self, phase: str) -> None:
            pass

    is_main = threading.current_thread() is threading.main_thread()
    intercept = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if intercept:
        signal.signal(signal.SIGINT, lambda *_: stops.append(KeyboardInterrupt()))
    try:
        yield Monitor()
    finally:
        if intercept:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if stops:
            raise stops[0] from None
