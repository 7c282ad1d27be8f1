"""A folder of checkpoints, each of which is whole or absent.

Files are written under staged names and synced. The manifest, renamed into place, commits them;
only then do they take MXNet's names. So a `.params` file without a manifest is MXNet's own.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._io import atomic, params_file
from .._io.lock import try_lock

FORMAT = 2
PARAMS, STATES, ARRAYS, MANIFEST = ".params", ".states", ".resume.npz", ".manifest.json"


class Damaged(ValueError):
    """This checkpoint cannot be used, but another may."""


@dataclass
class Checkpoint:
    name: str
    files: dict[str, Path]
    manifest: dict[str, Any] | None  # None if MXNet's own handler wrote it


def _fingerprint(path: Path) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
            size += len(block)
    return {"size": size, "sha256": digest.hexdigest()}


def _matches(path: Path, expected: dict[str, Any]) -> bool:
    try:
        return path.stat().st_size == expected["size"] and _fingerprint(path) == expected
    except OSError:
        return False


def _checksum(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _only_version_changed(manifest: dict[str, Any]) -> bool:
    known = [_checksum({**manifest, "format": version}) for version in range(1, FORMAT + 1)]
    return manifest.get("checksum") in known


class Store:
    def __init__(self, folder: str | os.PathLike[str], prefix: str) -> None:
        directory, self.prefix = os.path.split(os.path.join(folder, prefix))
        self.folder = Path(directory or ".").absolute()
        self.best_name = f"{self.prefix}-best"
        self._numbered = re.compile(re.escape(self.prefix) + r"-epoch([0-9]+)batch([0-9]+)")
        self._sequence: int | None = None

    def path(self, name: str, suffix: str) -> Path:
        return self.folder / (name + suffix)

    def numbers(self, name: str) -> tuple[int, int] | None:
        """The epoch and batch in a name, or None if it is not a numbered one of this prefix."""
        match = self._numbered.fullmatch(name)
        return (int(match[1]), int(match[2])) if match else None

    def exists(self, name: str) -> bool:
        return any(self.path(name, suffix).exists() for suffix in (MANIFEST, PARAMS))

    def newest_first(self) -> list[str]:
        """The numbered checkpoints. An earlier run may have left higher numbers than the last."""
        endings = [(file, end) for file in os.listdir(self.folder) for end in (MANIFEST, PARAMS)]
        names = {file[: -len(end)] for file, end in endings if file.endswith(end)}
        by_number = sorted(filter(self.numbers, names), key=lambda name: self.numbers(name) or ())
        order = {name: (self.manifest_or_none(name) or {}).get("sequence", 0) for name in by_number}
        ours = sorted((name for name in by_number if order[name]), key=lambda name: order[name])
        if not ours:
            return by_number[::-1]
        others = [name for name in by_number if not order[name]]
        later = [name for name in others if self._follows(name, ours[-1])]
        return [*(name for name in others if name not in later), *ours, *later][::-1]

    def manifest(self, name: str) -> dict[str, Any] | None:
        path = self.path(name, MANIFEST)
        if not os.path.lexists(path):
            return None
        try:
            if not path.is_file():
                raise OSError("it is not a file")
            manifest = json.loads(path.read_bytes())
            version = manifest["format"]
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise Damaged(f"{path.name} is not a readable manifest ({error})") from None
        if type(version) is int and version > FORMAT and not _only_version_changed(manifest):
            raise ValueError(
                f"{path} has format version {version}, which is newer than the version {FORMAT} "
                "that this release reads. Upgrade gluon-estimator."
            )
        files = manifest.get("files")
        if manifest.get("checksum") != _checksum(manifest) or not (
            isinstance(files, dict) and {PARAMS, STATES} <= set(files) <= {PARAMS, STATES, ARRAYS}
        ):
            raise Damaged(f"{path.name} has been changed since it was written")
        return manifest

    def open(self, name: str) -> Checkpoint:
        """A checkpoint whose files have been verified, as far as it allows."""
        manifest, files = self.manifest(name), {}
        for suffix in manifest["files"] if manifest else (PARAMS, STATES):
            path = files[suffix] = self.path(name, suffix)
            if manifest and not _matches(path, manifest["files"][suffix]):
                files[suffix] = atomic.staged(path)  # committed, but not yet renamed
                if not _matches(files[suffix], manifest["files"][suffix]):
                    fault = "does not match its checksum" if path.exists() else "is missing"
                    raise Damaged(f"{path.name} {fault}")
            elif not path.is_file():
                raise Damaged(f"{path.name} is missing")
        return Checkpoint(name, files, manifest)

    @contextmanager
    def locked(self) -> Iterator[Store]:
        """Hold the folder and prefix. The system releases the lock if the process is killed."""
        path = self.folder / f".{self.prefix}.lock"
        with ExitStack() as stack:
            with atomic.saving(path):
                self.folder.mkdir(parents=True, exist_ok=True)
                is_ours = stack.enter_context(try_lock(path))
            if not is_ours:
                raise RuntimeError(
                    f"Another run is saving checkpoints as {self.folder / self.prefix}. "
                    "Stop it, or give this run another model_dir or model_prefix."
                )
            self._recover()
            yield self

    def stage(self, name: str, suffix: str, write: Callable[[Path], None]) -> Path:
        path = self.path(name, suffix)
        try:
            with atomic.saving(path):
                atomic.staged(path).touch()  # for the system's own error, which MXNet would hide
                write(atomic.staged(path))
                if suffix == PARAMS:
                    params_file.check_whole(atomic.staged(path))
        except BaseException:
            self.abandon(name)
            raise
        return atomic.staged(path)

    def abandon(self, name: str) -> None:
        for suffix in (PARAMS, STATES, ARRAYS):
            atomic.remove(atomic.staged(self.path(name, suffix)))

    def commit(self, name: str, content: dict[str, Any], suffixes: list[str]) -> None:
        """Commit the staged files, together with any that an earlier commit has put in place."""
        paths = [self.path(name, suffix) for suffix in suffixes]
        manifest = {"format": FORMAT, "sequence": self._next_sequence(), "files": {}, **content}
        target = self.path(name, MANIFEST)
        try:
            for suffix, path in zip(suffixes, paths):
                with atomic.saving(path):
                    source = atomic.staged(path) if atomic.staged(path).exists() else path
                    atomic.sync(source)
                    manifest["files"][suffix] = _fingerprint(source)
            manifest["checksum"] = _checksum(manifest)
            with atomic.saving(target):
                atomic.staged(target).write_text(json.dumps(manifest, allow_nan=False) + "\n")
                atomic.sync(atomic.staged(target))
                atomic.sync_folder(self.folder)
                os.replace(atomic.staged(target), target)
        except Exception:
            atomic.remove(atomic.staged(target))
            self.abandon(name)
            raise
        with atomic.saving(target):
            atomic.sync_folder(self.folder)
        for path in paths:
            with atomic.saving(path):
                if atomic.staged(path).exists():
                    os.replace(atomic.staged(path), path)

    def delete(self, name: str) -> None:
        """The manifest goes last, so that what a crash leaves is never taken for MXNet's own."""
        extras = (self.manifest_or_none(name) or {}).get("extras", ())
        for suffix in (*extras, PARAMS, STATES, ARRAYS, MANIFEST):
            if os.sep not in suffix:
                atomic.remove(self.path(name, suffix))

    def was_saved(self, name: str) -> bool:
        """Whether a handler wrote it. A lone `.params` under such a name is the user's."""
        return any(self.path(name, suffix).exists() for suffix in (MANIFEST, STATES))

    def _recover(self) -> None:
        """Finish the renames of a save that was committed, and clear away one that was not."""
        staged = re.compile(
            rf"\.({self._numbered.pattern}|{re.escape(self.best_name)})(\.[a-z.]+)\.tmp"
        )
        for match in filter(None, map(staged.fullmatch, os.listdir(self.folder))):
            name, suffix, path = match[1], match[4], self.folder / match[0]
            expected = (self.manifest_or_none(name) or {}).get("files", {}).get(suffix)
            if expected and _matches(path, expected):
                with atomic.saving(self.path(name, suffix)):
                    os.replace(path, self.path(name, suffix))
            else:
                atomic.remove(path)

    def manifest_or_none(self, name: str) -> dict[str, Any] | None:
        try:
            return self.manifest(name)
        except ValueError:
            return None

    def _follows(self, name: str, ours: str) -> bool:
        """Whether a checkpoint with no readable manifest was written after our newest."""
        if self.path(name, MANIFEST).exists():
            return True  # damaged or of a newer format, which the user must hear of
        written = [self.path(name, PARAMS), self.path(ours, MANIFEST)]
        times = [path.stat().st_mtime if path.exists() else 0 for path in written]
        return (self.numbers(name) or ()) > (self.numbers(ours) or ()) and times[0] >= times[1]

    def _next_sequence(self) -> int:
        if self._sequence is None:
            manifests = filter(None, map(self.manifest_or_none, self.newest_first()))
            self._sequence = max((manifest["sequence"] for manifest in manifests), default=0)
        self._sequence += 1
        return self._sequence
