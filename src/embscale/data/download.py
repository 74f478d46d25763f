"""The files of a named dataset: those in its directory, after downloading any that are missing."""

import hashlib
import os
import time
from pathlib import Path

import platformdirs
from filelock import FileLock

from embscale.config.dataset import Origin, RemoteFile
from embscale.runtime.errors import UserError
from embscale.runtime.files import open_atomically, to_absolute_path
from embscale.runtime.terminal import err

RETRY_DELAYS = (1.0, 3.0)
"""The seconds before each further round of attempts at the sources whose failure may be transient."""

_TIMEOUT = 5, 60  # seconds to connect, and between bytes


class _ChecksumError(OSError):
    """A download whose content is not the expected one."""


def get_data_directory() -> Path:
    """Return the directory of the named datasets' files."""
    return to_absolute_path(os.environ.get("EMBSCALE_DATA") or platformdirs.user_data_dir("embscale"))


def fetch_files(origin: Origin) -> list[Path]:
    """Return the paths of `origin`'s files. A local one, unpacked or not, is used as it is and never changed."""
    directory = get_data_directory() / origin.folder
    return [_find_local_file(directory, file) or _download_file(origin, directory, file) for file in origin.files]


def _find_local_file(directory: Path, file: RemoteFile) -> Path | None:
    return next((directory / name for name in (file.name, file.archive) if name and (directory / name).is_file()), None)


def _download_file(origin: Origin, directory: Path, file: RemoteFile) -> Path:
    """Download `file` into `directory` from the first of its sources that matches its checksum. Return its path."""
    if not file.url:
        raise UserError(
            f"{origin.folder} has no download URL. Get {file.name} from {origin.page} and put it in {directory}"
        )
    target = directory / (file.archive or file.name)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".download.lock", mode=0o666):
            if path := _find_local_file(directory, file):  # another job downloaded it while this one waited
                return path
            err.print(f"Terms: {origin.terms}\nCite: {origin.citation}")
            if not (failures := _try_sources([file.url, *file.mirrors], target, file.checksum)):
                return target
    except OSError as error:
        failures = {str(directory): str(error)}
    raise UserError(
        f"{origin.folder} could not be downloaded ({'; '.join(f'{url}: {cause}' for url, cause in failures.items())}). "
        f"Download {file.url} some other way and save it as {target}, or set EMBSCALE_DATA"
    )


def _try_sources(urls: list[str], target: Path, checksum: str | None) -> dict[str, str]:
    """Write the first of `urls` that succeeds to `target`. If none does, return each one's last error."""
    import pooch  # slow to import

    failures, pending = {}, list(urls)
    for delay in (0.0, *RETRY_DELAYS):
        time.sleep(delay if pending else 0)
        for url in list(pending):
            err.print(f"Downloading {url}")
            download = pooch.HTTPDownloader(progressbar=err.is_terminal, timeout=_TIMEOUT, chunk_size=2**16)
            try:
                with open_atomically(target) as temporary_file:
                    download(url, temporary_file, None)
                    temporary_file.flush()
                    _verify_checksum(Path(temporary_file.name), checksum)
                return {}
            except OSError as error:  # which includes the errors of requests
                cause: BaseException = error
                while inner := cause.__cause__ or cause.__context__:  # outer errors only say that the request failed
                    cause = inner
                failures[url] = f"{type(error).__name__.lstrip('_')}: {cause}"
                status = getattr(getattr(error, "response", None), "status_code", 500)
                if isinstance(error, _ChecksumError) or (status < 500 and status != 429):
                    pending.remove(url)
    return failures


def _verify_checksum(path: Path, checksum: str | None) -> None:
    if not checksum:
        return
    algorithm, _, expected = checksum.partition(":")
    digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if algorithm == "git" else hashlib.new(algorithm)
    with path.open("rb") as content:
        actual = hashlib.file_digest(content, lambda: digest).hexdigest()
    if actual != expected:
        raise _ChecksumError(f"the download has the checksum {actual} instead of {expected}, and was deleted")
