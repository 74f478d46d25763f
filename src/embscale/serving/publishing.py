"""Writing a model over another: checking it, aligning it and replacing the files, under one lock."""

from dataclasses import replace
from pathlib import Path

from embscale.runtime.errors import UserError
from embscale.runtime.terminal import err
from embscale.serving.alignment import get_alignment_error
from embscale.serving.artifact import ModelArtifact
from embscale.serving.checks import check_replacement
from embscale.serving.conversion import align_artifact
from embscale.serving.directory import (
    DamagedModelError,
    check_output_directory,
    is_model_directory,
    read_artifact,
    write_artifact,
)
from embscale.serving.transaction import lock_directory


def publish_artifact(
    artifact: ModelArtifact,
    directory: Path,
    reference: ModelArtifact | None,
    *,
    histories: bool,
    new_users: bool,
    force: bool,
) -> tuple[ModelArtifact, list[str]]:
    """Write `artifact` to `directory`, and return it as it was aligned, with the names of its files.

    Args:
        reference: The model to align to. A refit is by default aligned to the model that it replaces.
        histories: Whether to store the users' items.
        new_users: Whether to store what computes a new user's vector.
        force: Whether to replace a model that `artifact` fails the checks against.
    """
    check_output_directory(directory)
    if reference and (reason := get_alignment_error(artifact, reference)):
        raise UserError(f"the model cannot be aligned as requested: {reason}")
    directory.mkdir(parents=True, exist_ok=True)
    with lock_directory(directory):
        if previous := read_existing_artifact(directory):
            _run_checks(artifact, previous, directory, force)
            if artifact.dtype != previous.dtype:
                err.print(f"The data type changes from {previous.dtype} to {artifact.dtype}.", style="yellow")
        elif is_model_directory(directory):
            err.print(f"The model in {directory} is damaged: replacing it without checks.", style="yellow")
        if previous and artifact.is_refit and not reference and artifact.is_dot_product:
            if reason := get_alignment_error(artifact, previous):
                err.print(f"Not aligned, since {reason}: do not mix these vectors with the old ones.", style="yellow")
            else:
                reference = previous
        if reference:
            artifact = align_artifact(artifact, reference)
            name = "the replaced model" if reference is previous else "the requested model"
            err.print(f"Aligned the vectors to {name}.", style="dim")
        stored = artifact if new_users else replace(artifact, fold_in=None)
        return artifact, write_artifact(stored if histories else stored.remove_histories(), directory)


def read_existing_artifact(directory: Path) -> ModelArtifact | None:
    """Return the model in `directory`, or None if there is none or it is damaged and so cannot be in service."""
    try:
        return read_artifact(directory) if is_model_directory(directory) else None
    except DamagedModelError:
        return None


def _run_checks(artifact: ModelArtifact, previous: ModelArtifact, directory: Path, force: bool) -> None:
    results = list(check_replacement(artifact, previous))
    has_passed = all(result.has_passed for result in results)
    report = "".join(
        f"\n  {result.measurement}" + ("" if result.has_passed else f"  FAILED, expected {result.limit}")
        for result in results
    )
    if not (has_passed or force):
        raise UserError(
            f"the new model fails its checks against the model in {directory}, which is unchanged:{report}\n"
            "The log may be truncated or misread. If the change is intended, pass --force, or force=True to save"
        )
    err.print(f"Compared with the model in {directory}:{report}", style="dim" if has_passed else "yellow")
