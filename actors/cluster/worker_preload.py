"""What each worker of a private Ray runs as it starts, while it has no actor yet."""

import importlib
import os
import threading
import time

WATCH_SECONDS = 1


def _exit_with_raylet(raylet_pid: int) -> None:
    """End this process once its parent has ended. Ray can leave a busy actor running."""
    while os.getppid() == raylet_pid:
        time.sleep(WATCH_SECONDS)
    os._exit(1)


threading.Thread(target=_exit_with_raylet, args=[os.getppid()], name="orphan", daemon=True).start()
# Ray sets this once it gives a worker its actor, but OpenMP reads it when it is loaded.
os.environ.setdefault("OMP_NUM_THREADS", "1")
importlib.import_module("torch")  # which leaves CUDA alone, so Ray can still choose the devices
