"""`python train.py ARGS` is `embscale train ARGS`. It uses the checkout's `.venv` if this Python lacks embscale."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    if find_spec("embscale") is None:
        scripts = Path(__file__).resolve().parent / ".venv/bin"
        if not (scripts / "embscale").exists() or Path(sys.executable).parent == scripts:
            sys.exit("error: embscale is not installed; run `make install` first")
        os.execv(scripts / "python", [str(scripts / "python"), *sys.argv])

    from embscale.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
