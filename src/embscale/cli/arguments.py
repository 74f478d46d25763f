"""Arguments that several commands share."""

import argparse


def create_parser(command: str, doc: str | None) -> argparse.ArgumentParser:
    """Return the parser of `command`, described by `doc`, the docstring of the command's module."""
    summary = (doc or "").partition(": ")[2]
    return argparse.ArgumentParser(prog=f"embscale {command}", description=summary[:1].upper() + summary[1:])


def create_sweep_parser(command: str, doc: str | None) -> argparse.ArgumentParser:
    """Return `create_parser`'s parser with the arguments of `add_overrides`."""
    return add_overrides(create_parser(command, doc))


def add_overrides(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add Hydra overrides and `--config-dir` to `parser`, and return it."""
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for `embscale train`")
    parser.add_argument("-m", "--multirun", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("-cd", "--config-dir", metavar="DIR", help="a directory of further options")
    return parser


class _VersionAction(argparse.Action):
    """Prints the versions. Unlike `action="version"`, it reads the package metadata only if the flag is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"embscale {version('embscale')} (Hydra {version('hydra-core')})")
        parser.exit()


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--version` to `parser`."""
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version and exit")


def create_study_parser(command: str, doc: str | None) -> argparse.ArgumentParser:
    """Return `create_parser`'s parser with an optional STUDY argument."""
    parser = create_parser(command, doc)
    parser.add_argument("study", nargs="?", default="multirun/default", metavar="STUDY", help="default: %(default)s")
    return parser
