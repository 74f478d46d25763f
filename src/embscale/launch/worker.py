"""A worker process that trains cells one after another, and exits as soon as its launcher does."""

import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from embscale.runtime.errors import UserError
from embscale.study.cell import Cell
from embscale.training.worker_env import ENVIRONMENT


class Worker:
    """The launcher's handle on a worker. It sends (task, arguments), and receives heartbeats and then the result."""

    def __init__(self) -> None:
        self.pipe, worker_pipe = Pipe()
        self.gpu: int | None = None
        """The GPU on which it holds memory, once it has used one."""
        self._has_imported_trainer = False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        self._output_offset = 0
        paths = os.pathsep.join(dict.fromkeys([*filter(None, sys.path), os.curdir]))
        loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        with worker_pipe:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(worker_pipe.fileno())],
                pass_fds=[worker_pipe.fileno()],
                env={**ENVIRONMENT, **loopback, **os.environ, "PYTHONPATH": paths},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,  # Ctrl-C is for the launcher to handle
            )

    def send_task(self, task: str, *arguments: Any) -> None:
        """Ask the worker to run the handler `task` on `arguments`."""
        with suppress(OSError):  # `receive_message` reports that the process has exited
            self.pipe.send((task, arguments))

    def prefetch_imports(self, cells: Sequence[Cell]) -> None:
        """Have the worker import Lightning now, if any of `cells` needs it. The worker does not reply."""
        if not self._has_imported_trainer and (
            cell := next((c for c in cells if c.config.model.footprint.kind != "solver"), None)
        ):
            self._has_imported_trainer = True
            self.send_task("import", cell.config)

    def receive_message(self) -> Any:
        """Return the worker's next message, or a `WorkerExit` if its process has exited."""
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            code = self._process.wait()
        return WorkerExit(code, self.read_output())

    def read_output(self) -> str:
        """Return what the process has printed since the previous call."""
        descriptor = self._output.fileno()  # pread leaves the offset, which the process shares, unchanged
        output = os.pread(descriptor, os.fstat(descriptor).st_size - self._output_offset, self._output_offset)
        self._output_offset += len(output)
        return output.decode(errors="replace")

    def stop(self) -> None:
        """Kill the process, and release its pipe and output file."""
        with suppress(ProcessLookupError):
            self._process.kill()
        self._process.wait()
        self.pipe.close()
        self._output.close()


class WorkerExit:
    """The exit of a worker's process with `code`, after it printed `output`."""

    def __init__(self, code: int, output: str) -> None:
        self.output = output
        if code == -signal.SIGKILL:
            self.message = "its process was killed (SIGKILL), as the system does when memory runs out"
        elif code < 0 or code > 128:
            self.message = f"its process was terminated by {signal.strsignal(abs(code) % 128)!r}"
        else:
            self.message = f"its process exited with code {code}: {' '.join(output.splitlines()[-1:])}"


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable garbage collection during imports, and exclude the imported objects from later collections."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def serve_tasks(pipe: Connection) -> None:
    """Run the tasks that arrive on `pipe`, and exit as soon as it closes, even during a task."""
    tasks: queue.Queue[bytes] = queue.Queue()

    def receive_tasks() -> None:
        with suppress(EOFError, OSError):
            while True:
                tasks.put(pipe.recv_bytes())
        os._exit(1)

    threading.Thread(target=receive_tasks, daemon=True).start()
    with _disable_garbage_collection():
        from embscale.inspection.cells import inspect_cells
        from embscale.training.run import import_trainer, run_cell

    handlers: dict[str, Callable[..., Any]] = {"inspect": inspect_cells, "run": partial(run_cell, heartbeat=pipe.send)}
    while True:
        task, arguments = pickle.loads(tasks.get())
        if task == "import":
            with _disable_garbage_collection():
                import_trainer(*arguments)
            continue
        try:
            pipe.send(handlers[task](*arguments))
        except UserError as error:
            pipe.send(error)


if __name__ == "__main__":
    serve_tasks(Connection(int(sys.argv[1])))
