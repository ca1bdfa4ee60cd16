"""The child that `DrafterProcess` starts. It prints one JSON line: that it is ready, or why it is not."""

import contextlib
import gc
import json
import os
import sys
import threading
from pathlib import Path

from spectre_jax import logs
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import SpectreError
from spectre_jax.engine.build import build_engine
from spectre_jax.transport.ports import unix_address


def _exit_with_parent(socket: Path) -> None:
    os.read(0, 1)
    with contextlib.suppress(OSError):  # A parent that was killed has left the folder behind.
        socket.unlink(missing_ok=True)
        socket.parent.rmdir()
    os._exit(0)


def main(model: str, options: str, log_level: str, socket: str) -> None:
    logs.set_up(int(log_level), "drafter")
    threading.Thread(target=_exit_with_parent, args=(Path(socket),), daemon=True).start()
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not be taken for the report.
    address = unix_address(Path(socket))
    try:
        engine = build_engine(model, EngineOptions(**json.loads(options)), draft_address=address, serves=False)
    except SpectreError as error:
        print(json.dumps({"error": str(error)}), file=report, flush=True)
        return
    gc.freeze()  # Or a full collection would walk all of JAX and every program, while a target waits.
    print(json.dumps({"ready": True}), file=report, flush=True)
    engine.loop.join()
    engine.close()
    os._exit(1)  # The engine has failed, and at exit JAX might wait for a stuck device.


if __name__ == "__main__":
    main(*sys.argv[1:])
