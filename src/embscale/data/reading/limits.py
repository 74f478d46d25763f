"""The limits on input files, and their checks."""

from pathlib import Path

from embscale.runtime.errors import UserError

MAX_LINE = 2**24
MAX_ARRAY_BYTES = 2**28
LIMITS = {
    "GiB": (32, "keep only the columns in use"),
    "rows": (200_000_000, "keep a sample of its users"),
    "columns": (100_000, "save one row per user and item, or pass dataset.format=adjacency if a line lists items"),
    "MiB in a line": (MAX_LINE >> 20, "give each row its own line"),
    "times its size when decoded": (1000, "drop repeated rows and shorten its ids"),
}
"""Each limit and its remediation, by unit."""


def check_limit(name: str, amount: float, unit: str) -> None:
    """Raise a `UserError` about the file `name` if `amount` exceeds the limit for `unit`."""
    limit, remediation = LIMITS[unit]
    if amount > limit:
        raise UserError(f"{name} has more than the limit of {limit:,} {unit}: {remediation}")


def check_expansion(path: Path, n_bytes: float) -> None:
    """Raise a `UserError` if `n_bytes`, the decoded size of `path`, indicates a decompression bomb."""
    if n_bytes > 2**28:
        check_limit(path.name, n_bytes / path.stat().st_size, "times its size when decoded")
