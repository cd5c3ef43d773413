"""A spawned worker dies with its gateway, even in the middle of a step."""

import os
import threading


def hold(descriptor: int) -> None:
    """Exit once the pipe's other end closes. The thread touches no array."""

    def watch() -> None:
        while os.read(descriptor, 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
