"""`embscale train`: pass the overrides to Hydra, whose sweeper plugin runs the launch."""

import argparse
import logging
import math
import sys
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from embscale.cli import COMMANDS
from embscale.cli.arguments import add_version_flag
from embscale.config.arguments import defer_override, normalize_override
from embscale.config.composition import CONFIG_NAME, start_hydra
from embscale.config.jobs import build_grids, expand_axis, load_master_config

_INFO_CHOICES = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]


def main(argv: list[str]) -> int:
    """Run the sweep, or print the information, that `argv` requests. Return the exit code."""
    parser = _create_parser()
    args = parser.parse_intermixed_args(argv)
    if args.shell_completion:
        from embscale.config.completion import run_completion

        return run_completion(args.overrides, COMMANDS)
    if (args.package and not args.cfg) or (args.resolve and not (args.cfg or args.help)):
        parser.error("--package and --resolve need --cfg")
    overrides = [normalize_override(override) for override in args.overrides]
    with start_hydra(args.config_dir) as application:
        master = load_master_config(application.config_loader, overrides)
        if args.help or args.hydra_help or args.cfg or args.info:
            _print_information(application, master, parser, args)
        elif master.hydra.sweeper._target_.startswith("hydra_plugins.embscale_sweep."):
            application.multirun(CONFIG_NAME, run_hydra_job, list(map(defer_override, overrides)))
        else:
            _run_other_sweeper(application, master, overrides)
    return 0


def run_hydra_job(config: DictConfig) -> float | None:
    """Call `run_job`, which is imported late so that `--help` and `--cfg` start quickly."""
    from embscale.launch.hydra_jobs import run_job

    return run_job(config)


def _create_parser() -> argparse.ArgumentParser:
    """Return a parser of Hydra's flags that accepts them anywhere among the overrides."""
    parser = argparse.ArgumentParser(prog="embscale train", add_help=False)
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE[,VALUE...]")
    parser.add_argument("-m", "--multirun", action="store_true", help="optional, since every launch is a sweep")
    parser.add_argument("-cd", "--config-dir", help="a directory of further options")
    parser.add_argument("-p", "--package", help="the part of the config that --cfg prints")
    parser.add_argument("--resolve", action="store_true", help="resolve interpolations in --cfg and --help")
    add_version_flag(parser)
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the first cell's config")
    actions.add_argument("-i", "--info", nargs="?", const="all", choices=_INFO_CHOICES, help="describe Hydra's setup")
    actions.add_argument("-sc", "--shell-completion", action="store_true", help="install=SHELL or uninstall=SHELL")
    parser.add_argument("-h", "--help", action="store_true", help="list the groups and settings")
    parser.add_argument("--hydra-help", action="store_true", help="list Hydra's flags and groups")
    return parser


def _print_information(
    application: Any, master: DictConfig, parser: argparse.ArgumentParser, args: argparse.Namespace
) -> None:
    """Have Hydra print the help, config or information that `args` requests, for the first cell of the sweep."""
    first_cell, comments = _select_first_cell(application, master)
    args.overrides = [*master.hydra.overrides.hydra, *first_cell]
    if args.help:
        application.app_help(CONFIG_NAME, parser, args)
    elif args.hydra_help:
        args.overrides = []
        application.hydra_help(CONFIG_NAME, parser, args)
    elif args.info:
        application.show_info(args.info, CONFIG_NAME, args.overrides)
    else:
        sys.stdout.writelines(f"# {comment}\n" for comment in comments)
        application.show_cfg(CONFIG_NAME, args.overrides, args.cfg, args.package, args.resolve)


def _select_first_cell(application: Any, master: DictConfig) -> tuple[list[str], list[str]]:
    """Return the overrides of the first cell of the sweep in `master`, and lines that describe each of its grids.

    A key with a continuous range, as Optuna's sweeper accepts, keeps its default.
    """
    parser = OverridesParser.create(application.config_loader)
    first_cells, lines = [], []
    for grid in build_grids(parser, master, list(master.hydra.overrides.task)):
        ranges = [str(override.input_line) for override in grid if override.is_interval_sweep()]
        axes = [expand_axis(override) for override in grid if not override.is_interval_sweep()]
        first_cells.append([axis[0] for axis in axes])
        swept = [",".join([axis[0], *(text.partition("=")[2] for text in axis[1:])]) for axis in axes if axis[1:]]
        if swept or ranges:
            size = "A search" if ranges else f"{math.prod(map(len, axes)):,} cells"
            lines.append(f"{size}: {' '.join(swept + ranges)}")
    return first_cells[0], [*lines, "The config of the first cell:"] if lines else []


def _run_other_sweeper(application: Any, master: DictConfig, overrides: list[str]) -> None:
    """Run a sweeper from another plugin, such as Optuna's, and print its log, which has the best parameters."""
    # Optuna's default is to minimize, and a job returns a score.
    if "direction" in master.hydra.sweeper and not any("hydra.sweeper.direction=" in text for text in overrides):
        overrides = [*overrides, "hydra.sweeper.direction=maximize"]
    logger, handler = logging.getLogger("hydra_plugins"), logging.StreamHandler(sys.stdout)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        application.multirun(CONFIG_NAME, run_hydra_job, overrides)
    finally:
        logger.removeHandler(handler)
