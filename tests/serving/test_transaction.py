"""Replacing a model in place: what readers, other writers and a crash can observe."""

import errno
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest

import embscale as package
from tests.serving.support import FORMAT_1, get_lists, make_model, read_files


def list_names(directory):
    return {path.name for path in directory.iterdir()}


@contextmanager
def spy_on_file_changes(callback):
    """Call `callback` before each rename or removal, except for those that it makes itself."""
    is_active = False

    def wrap_function(function):
        def call_function(*arguments, **keywords):
            nonlocal is_active
            if not is_active:
                is_active = True
                callback()
                is_active = False
            return function(*arguments, **keywords)

        return call_function

    with mock.patch("os.replace", wrap_function(os.replace)), mock.patch("os.unlink", wrap_function(os.unlink)):
        yield


def test_a_crash_at_any_step_leaves_one_whole_model_that_can_be_replaced(model, directory, tmp_path):
    (directory / "notes.txt").write_text("unrelated")
    old_files, states, snapshots = read_files(directory), [], []

    def record_state():
        states.append(read_files(directory))
        if len(states) % 8 == 0:
            snapshots.append(shutil.copytree(directory, tmp_path / str(len(states)), symlinks=True))

    with spy_on_file_changes(record_state):
        names = package.load(FORMAT_1 / "models/neumf").save(directory, force=True)
    old_count = states.count(old_files)
    assert 0 < old_count < len(states)
    assert states[old_count:] == [read_files(directory)] * (len(states) - old_count)
    assert list_names(directory) == {*names, "notes.txt"}
    assert "users.npy" not in names
    assert any((snapshot / "model.json").is_symlink() for snapshot in snapshots)
    for snapshot in snapshots:
        model.save(snapshot, force=True)
        assert {path.name for path in snapshot.iterdir() if not path.is_symlink()} == {*old_files}
        assert get_lists(package.load(snapshot)) == get_lists(model)


@pytest.mark.parametrize("step", range(0, 48, 6))
def test_an_interrupted_write_leaves_one_whole_model_and_no_temporary_file(model, directory, step):
    new, names = make_model(seed=1), list_names(directory)
    callback = mock.Mock(side_effect=[None] * step + [KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt), spy_on_file_changes(callback):
        new.save(directory)
    assert {path.name for path in directory.iterdir() if not path.is_symlink()} == names
    assert get_lists(package.load(directory)) in (get_lists(model), get_lists(new))


def test_the_directory_and_the_permissions_are_preserved(directory, tmp_path):
    """A bind mount refers to the directory's inode."""
    directory.chmod(0o2750)
    (directory / "histories.npz").chmod(0o600)
    if os.getuid() == 0:
        for path in (directory, *directory.iterdir()):
            os.chown(path, 1234, 5678)

    def get_permissions():
        statuses = {path.name: path.stat() for path in (directory, *directory.iterdir())}
        return {name: (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) for name, status in statuses.items()}

    expected, inode = get_permissions(), directory.stat().st_ino
    make_model(seed=1).save(directory)
    assert (get_permissions(), directory.stat().st_ino) == (expected, inode)
    package.load(FORMAT_1 / "models/neumf").save(directory, force=True)
    assert get_permissions()["weights.npz"] == expected["histories.npz"]


def test_concurrent_writers_and_readers_see_whole_models(model, directory):
    models = [make_model(seed) for seed in range(3)]
    expected = list(map(get_lists, models))
    with ThreadPoolExecutor(2) as pool:
        writes = [pool.submit(models[index % 3].save, directory) for index in range(6)]
        while not all(write.done() for write in writes):
            assert get_lists(package.load(directory)) in expected
    assert list_names(directory) == {name for write in writes for name in write.result()}
    assert get_lists(package.load(directory)) in expected


@pytest.mark.parametrize("function", ["os.link", "os.symlink"])
def test_a_file_system_without_links_gets_the_new_model(directory, function):
    with mock.patch(function, side_effect=OSError(errno.EPERM, "not supported")) as patched:
        names = (new := make_model(seed=1)).save(directory)
    assert patched.called
    assert list_names(directory) == {*names}
    assert get_lists(package.load(directory)) == get_lists(new)
