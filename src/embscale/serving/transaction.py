"""Replacing several files of a directory at one instant, in place.

Swapping the directory itself would empty its bind mounts and lose its owner, and renaming the files one at a time
would expose a mixture. So each file first becomes a symbolic link, through `current`, to a hard link of itself. One
rename of `current` then switches them all, and the links become regular files again:

    users.npy -> .embscale-update/current/users.npy        .embscale-update/current -> old, then new

At every step, also after a crash, the directory shows all the old files or all the new ones.
"""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from embscale.runtime.errors import UserError

_UPDATE = ".embscale-update"
_TRAVERSAL_BITS = stat.S_IXUSR | stat.S_IXGRP | stat.S_IXOTH


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Wait until no other writer holds the lock of `directory`, and remove what a killed one has left."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        _finish_update(directory)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def replace_files(directory: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a private directory to write into, whose files then replace those of the locked `directory`.

    Args:
        names: The files to replace. One that was not written is removed. The last is the manifest: on a file system
            without links it is absent while the others are renamed one at a time.
    """
    staged = directory / _UPDATE / "staged"
    try:
        staged.mkdir(mode=0o700, parents=True)
        yield staged
        old_files = [directory / name for name in names if (directory / name).exists()]
        for path in staged.iterdir():
            _copy_permissions(path, old_files)
        try:
            _swap_through_links(directory, staged, old_files)
        except OSError:
            (directory / names[-1]).unlink(missing_ok=True)
        for name in names:
            if (staged / name).exists():
                (staged / name).replace(directory / name)
            else:
                (directory / name).unlink(missing_ok=True)
    finally:
        _finish_update(directory)


def _copy_permissions(path: Path, old_files: Sequence[Path]) -> None:
    """Give `path` the owner, group, mode and ACL of the file that it replaces, or else of the most private one."""
    if not old_files:
        return
    source = min(old_files, key=lambda old: (old.name != path.name, (old.stat().st_mode & 0o777).bit_count()))
    expected = source.stat()
    for owner, group in ((-1, expected.st_gid), (expected.st_uid, -1)):
        with suppress(OSError):  # only root can change the owner
            os.chown(path, owner, group)
    if path.stat().st_gid != expected.st_gid and (expected.st_mode >> 3) & 0o7 != expected.st_mode & 0o7:
        raise UserError(
            f"{source} grants access to group {expected.st_gid}, which this user cannot assign to the new file. "
            "Run the command as a member of that group, or change the file's group"
        )
    shutil.copystat(source, path)
    os.utime(path)


def _swap_through_links(directory: Path, staged: Path, old_files: Sequence[Path]) -> None:
    """Make `directory` show the files of `staged` instead of `old_files`, through symbolic links."""
    update, new_files = directory / _UPDATE, list(staged.iterdir())
    for version, files in ((update / "old", old_files), (update / "new", new_files)):
        version.mkdir()
        for file in files:
            (version / file.name).hardlink_to(file.resolve())
        for path in (version, update):
            path.chmod(path.stat().st_mode | _TRAVERSAL_BITS)  # whatever the umask
            _sync_directory(path)
    _replace_with_symlink(update / "current", "old", update)
    for name in {file.name for file in (*old_files, *new_files)}:
        _replace_with_symlink(directory / name, f"{_UPDATE}/current/{name}", update)
    _sync_directory(directory)
    _replace_with_symlink(update / "current", "new", update)
    _sync_directory(update)


def _replace_with_symlink(path: Path, target: str, update: Path) -> None:
    (update / "symlink").symlink_to(target)
    (update / "symlink").replace(path)


def _finish_update(directory: Path) -> None:
    """Turn the links of an interrupted update into the files that they show, and remove its working directory."""
    if not (update := directory / _UPDATE).exists():
        return
    for path in directory.iterdir():
        if path.is_symlink() and path.readlink().is_relative_to(_UPDATE):
            if path.exists():
                (update / "file").unlink(missing_ok=True)
                (update / "file").hardlink_to(path.resolve())
                (update / "file").replace(path)
            else:
                path.unlink()
    _sync_directory(directory)
    shutil.rmtree(update)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    with suppress(OSError):  # some network file systems reject it
        os.fsync(descriptor)
    os.close(descriptor)
