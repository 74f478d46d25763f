"""The consoles that all commands print through, and formatting of numbers and paths."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Exit with the status of SIGPIPE, but through SystemExit so that cleanup handlers run."""
        discard_output()
        raise SystemExit(128 + signal.SIGPIPE)


# Markup is off so that names from users print as typed; style text with rich.text.Text.
out = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def discard_output() -> None:
    """Redirect standard output and standard error to the null device."""
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    """Print `rows` under `header`, with the first `text_columns` aligned left and the others right.

    Unlike rich's Table, this never truncates or wraps a cell, and is fast for thousands of rows.
    """
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]

    def format_line(cells: Sequence[str]) -> str:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        padded = (
            cell + gap if i < text_columns else gap + cell
            for i, (cell, gap) in enumerate(zip(cells, gaps, strict=True))
        )
        return "  ".join(padded).rstrip()

    out.print(format_line(header), style="bold")
    out.out("\n".join(map(format_line, rows)))


def format_size(n_bytes: float) -> str:
    """Format `n_bytes` in MiB, GiB or TiB."""
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30)):
        if n_bytes >= scale:
            return f"{n_bytes / scale:,.1f} {unit}"
    return f"{n_bytes / 2**20:.0f} MiB"


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def shorten_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is inside it, and otherwise unchanged."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def format_count(n: int, noun: str) -> str:
    """Format `n` with the singular or plural of `noun`."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"
