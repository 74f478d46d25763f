"""Wall time, CPU time and peak memory of a command with all its child processes."""

import resource
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

EMBSCALE = (sys.executable, "-m", "embscale")
_SAMPLE_INTERVAL_SECONDS = 0.1


@dataclass(frozen=True)
class CommandResult:
    wall: float
    cpu: float
    peak_bytes: int
    """The largest sampled sum of the resident memory of the process tree."""
    output: str


def run_command(*arguments: object) -> CommandResult:
    """Run the command `arguments`, and return its resource usage and output. Exit with that output if it fails."""
    command, peak_bytes = list(map(str, arguments)), 0
    start_wall, start_cpu = time.monotonic(), _read_child_cpu_seconds()
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        root = psutil.Process(process.pid)
        while process.returncode is None:
            peak_bytes = max(peak_bytes, _measure_tree_bytes(root))
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_INTERVAL_SECONDS)
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise SystemExit(f"`{shlex.join(command)}` exited with status {process.returncode}:\n{output}")
    return CommandResult(time.monotonic() - start_wall, _read_child_cpu_seconds() - start_cpu, peak_bytes, output)


def _read_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _measure_tree_bytes(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):  # a process can exit during the scan
        for process in (root, *root.children(recursive=True)):
            total += process.memory_info().rss
    return total
