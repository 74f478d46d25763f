"""The `embscale` command. A sub-command's module is imported only when it runs, which keeps start-up short."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from embscale.cli.arguments import add_version_flag
from embscale.runtime.errors import UserError
from embscale.runtime.platforms import check_platform

COMMANDS = {
    "choose": "find the best model for your data within a width budget",
    "train": "train a sweep's missing cells",
    "plan": "list a sweep's cells with their memory and time, and train nothing",
    "status": "show what is done, running or failed in a study",
    "data": "describe a dataset as training would read it",
    "probe": "test one statement of the paper's theory on a dataset",
    "report": "write the report of a study or a CSV file",
    "compare": "test methods against a baseline, in a table for a paper",
    "split": "write a study's split as CSV files, to train another model on",
    "evaluate": "score an outside model's vectors or lists beside the advised cell",
    "dashboard": "send a study's curves to Weights & Biases",
    "refit": "train the advised settings on all the data, into a model directory",
    "export": "write the advised cell, as it was tested, to a model directory",
    "recommend": "list users' top items from a model directory or a study",
    "similar": "list the items that are nearest to an item",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the sub-command in `argv` (by default the process's arguments), and return its exit code."""
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in ("-sc", "--shell-completion"):  # as Hydra's completion scripts call it
        argv = ["train", *argv]
    parser = argparse.ArgumentParser(
        prog="embscale",
        description="Learn how a recommender behaves as its embedding gets wider.",
        epilog="`embscale COMMAND --help` says more.",
    )
    add_version_flag(parser)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.path.append(str(Path.cwd()))  # so that a `_target_` can name a module there
    try:
        check_platform()
        from embscale.launch.signals import handle_termination_signals  # uses signals that Windows lacks

        with handle_termination_signals():
            return int(importlib.import_module(f"embscale.cli.{command}").main(list(argv[1:])))
    except BrokenPipeError:  # the reader of stdout, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
