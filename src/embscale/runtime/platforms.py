"""The check for a supported operating system."""

import sys

from embscale.runtime.errors import UserError


def check_platform() -> None:
    """Raise UserError on Windows."""
    if sys.platform == "win32":
        raise UserError("embscale does not run on Windows itself: install it in WSL 2")
