"""Writes a project into a folder: all of it or nothing, and over no file but its own."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from torch_npu_backend._base.artifact import Data
from torch_npu_backend._base.errors import PackageError

RECORD = ".deployed.json"  # the SHA-256 of each file as it was written

Files = Mapping[str, Sequence[Data]]  # each in pieces, by its path in the project


def write_project(folder: Path, files: Files, mode: int) -> None:
    """A file that is already right is left alone, so that it isn't built again. One that an earlier
    project had and this lacks is removed, unless it was edited. `mode` is the new files'."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise PackageError(f"can't deploy to {folder}: it is not a folder")
    digests, recorded = {name: _digest(pieces) for name, pieces in files.items()}, _record(folder)
    found = {name: _found(folder, name) for name in digests | recorded}
    if taken := [n for n in digests if found[n] not in (None, digests[n], recorded.get(n))]:
        raise PackageError(
            f"can't deploy to {folder}: deploy didn't write these files, or they have been edited "
            f"since: {', '.join(taken)}. Move them away, or deploy to another folder"
        )
    changed = {name: files[name] for name in digests if found[name] != digests[name]}
    stale = [name for name in recorded if name not in digests and found[name] == recorded[name]]
    record = json.dumps({"deployed": digests}, indent=1).encode()
    _replace(folder, changed | {RECORD: [record]}, stale, mode)


def _digest(pieces: Sequence[Data]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _found(folder: Path, name: str) -> str | None:
    """The digest of the file, "" if something else is in its way, or None if nothing is."""
    path, parents = folder / name, [folder / parent for parent in Path(name).parents[:-1]]
    if any(p.is_symlink() or (p.exists() and not p.is_dir()) for p in parents) or path.is_symlink():
        return ""
    if not path.is_file():
        return "" if path.exists() else None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record(folder: Path) -> dict[str, str]:
    if (found := _found(folder, RECORD)) is None:
        return {}
    with contextlib.suppress(ValueError, LookupError, TypeError):
        listed = dict(json.loads((folder / RECORD).read_bytes() if found else "")["deployed"])
        if all(map(is_inside, listed)) and all(listed.values()):
            return listed
    raise PackageError(f"can't deploy to {folder}: its {RECORD} is not one that deploy wrote")


def is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not (path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name)


def _replace(folder: Path, files: Files, stale: Sequence[str], mode: int) -> None:
    """All is written aside first. Then come only renames, which are undone if one fails."""
    with contextlib.ExitStack() as undo:

        def make_folder(path: Path) -> None:
            if not path.is_dir():
                make_folder(path.parent)
                path.mkdir()
                undo.callback(path.rmdir)

        def move(source: Path, target: Path) -> None:
            os.replace(source, target)
            undo.callback(os.replace, target, source)

        make_folder(folder)
        aside = Path(tempfile.mkdtemp(".partial", ".", folder))
        undo.callback(shutil.rmtree, aside)
        for at, pieces in enumerate(files.values()):
            with open(aside / f"new{at}", "xb", opener=lambda p, f: os.open(p, f, mode)) as file:
                file.writelines(pieces)
        for at, name in enumerate([*stale, *files]):
            if (folder / name).exists():
                move(folder / name, aside / f"old{at}")
        for at, name in enumerate(files):
            make_folder((folder / name).parent)
            move(aside / f"new{at}", folder / name)
        undo.pop_all()
    shutil.rmtree(aside)
    for parent in (parent for name in stale for parent in Path(name).parents[:-1]):
        with contextlib.suppress(OSError):  # it isn't empty
            (folder / parent).rmdir()
