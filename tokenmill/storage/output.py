"""A stage's claim on its output folder, from the lock to the final swap.

Output is a set of files and a manifest (training.json, meta.json) that lists their checksums. New output
is written and synced under a hidden folder. The swap then records its plan, removes the old manifest,
moves the files, and puts the new manifest last. So a manifest stands only beside complete files, and the
next run finishes a swap that was cut short.
"""

import contextlib
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from ..errors import TokenmillError
from .files import read_json, sha256_of, sync, write_json

logger = logging.getLogger(__name__)
Manifest = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    name: str
    manifest: str
    format_version: int
    checksums: Callable[[Manifest], dict[str, str]]  # the files that a manifest lists, by relative path

    def files_of(self, manifest: Manifest | None, folder: Path) -> dict[str, str]:
        """The files that a manifest of ours lists inside `folder`; none for anything else."""
        if not manifest or "fingerprint" not in manifest:
            return {}
        try:
            listed = self.checksums(manifest)
            return {name: digest for name, digest in listed.items() if is_inside(name, folder)}
        except (KeyError, TypeError, AttributeError):
            return {}


def is_inside(name: str, folder: Path) -> bool:
    path = Path(name)
    return not path.is_absolute() and ".." not in path.parts and (folder / path) != folder


class Output:
    """Use `claim` to get one."""

    def __init__(self, folder: Path, stage: Stage) -> None:
        self.folder, self.stage = folder, stage
        self.hidden = folder / f".tokenmill-{stage.name}"
        self.work, self.staging, self.scratch = (self.hidden / name for name in ("work", "new", "scratch"))
        self._plan = self.hidden / "swap.json"

    def current(self, fingerprint: str, *, overwrite: bool, may_be_edited: bool) -> Manifest | None:
        """The manifest, if this very job's output is here and whole. Refuses to go on over other output.

        Files that `may_be_edited` by their owner are not rebuilt without `overwrite`.
        """
        path = self.folder / self.stage.manifest
        if not path.exists():
            return None
        manifest = read_json(path) or {}
        if manifest.get("fingerprint") == fingerprint and (files := self.stage.files_of(manifest, self.folder)):
            missing = [name for name in files if not (self.folder / name).is_file()]
            changed = [name for name in files if name not in missing and sha256_of(self.folder / name) != files[name]]
            if not missing and not changed:
                shutil.rmtree(self.work, ignore_errors=True)
                return manifest
            if changed and may_be_edited and not overwrite:
                raise TokenmillError(
                    f"{self.folder / changed[0]} has changed since it was written. "
                    "Pass --overwrite_output_dir to write it again, or choose another --output_dir."
                )
            logger.warning(
                "%s is missing or damaged, so the output is made again.", self.folder / (missing + changed)[0]
            )
        elif not overwrite:
            raise TokenmillError(
                f"{self.folder} holds output from other inputs or arguments (see {self.stage.manifest}). "
                "Pass --overwrite_output_dir to replace it, or choose another folder."
            )
        return None

    def refuse_to_replace(self, names: Iterable[str], *, overwrite: bool) -> None:
        """Stop if one of the files to write is here already, and is not from an earlier run."""
        ours = self._old_files()
        for name in names:
            path = self.folder / name
            if path.is_dir():
                raise TokenmillError(f"{path} is a folder, where a file must go. Move it, or choose another folder.")
            if path.exists() and name not in ours and not overwrite:
                raise TokenmillError(
                    f"{path} exists, and no {self.stage.manifest} says that tokenmill wrote it. "
                    "Pass --overwrite_output_dir to replace it, or choose another folder."
                )

    def publish(self, manifest: Manifest) -> None:
        """Swap the staged files that `manifest` lists for the old output."""
        names = list(self.stage.checksums(manifest))
        write_json(self.staging / self.stage.manifest, manifest)
        for path in (*self.staging.rglob("*"), self.staging):
            sync(path)
        write_json(self._plan, {"remove": sorted(self._old_files().keys() - set(names)), "add": names})
        sync(self._plan)
        sync(self.hidden)
        self.finish_swap()
        shutil.rmtree(self.work, ignore_errors=True)

    def finish_swap(self) -> None:
        """Carry out the recorded plan, if there is one. Every step can be repeated."""
        plan, manifest = read_json(self._plan), self.stage.manifest
        if plan and (self.staging / manifest).exists():
            remove, add = ([name for name in plan[key] if is_inside(name, self.folder)] for key in ("remove", "add"))
            (self.folder / manifest).unlink(missing_ok=True)
            sync(self.folder)
            for name in remove:
                (self.folder / name).unlink(missing_ok=True)
                for parent in list(Path(name).parents)[:-1]:
                    with contextlib.suppress(OSError):  # not empty
                        (self.folder / parent).rmdir()
            for name in add:
                if (self.staging / name).exists():
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (self.staging / name).replace(self.folder / name)
            for parent in {(self.folder / name).parent for name in add}:
                sync(parent)
            (self.staging / manifest).replace(self.folder / manifest)
            sync(self.folder)
        self._plan.unlink(missing_ok=True)

    def clear_temporary_files(self) -> None:
        if not self._plan.exists():
            for folder in (self.staging, self.scratch):
                shutil.rmtree(folder, ignore_errors=True)
            if not any(self.work.glob("*/*.json")):
                shutil.rmtree(self.work, ignore_errors=True)

    def _old_files(self) -> dict[str, str]:
        return self.stage.files_of(read_json(self.folder / self.stage.manifest), self.folder)


@contextlib.contextmanager
def claim(folder: Path, stage: Stage) -> Iterator[Output]:
    """Lock `folder` for one stage. After a failure, only finished work units are left behind."""
    output = Output(folder, stage)
    created = [path for path in (output.hidden, folder, *folder.parents) if path == output.hidden or not path.exists()]
    lock = filelock.FileLock(output.hidden / "lock", blocking=False)
    try:
        output.hidden.mkdir(parents=True, exist_ok=True)
        lock.acquire()
        if not Path(lock.lock_file).exists():  # we locked a file that a finishing run had just removed
            lock.release()
            raise filelock.Timeout(lock.lock_file)
    except filelock.Timeout:
        raise TokenmillError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise TokenmillError(f"Cannot write to {folder} ({error.strerror}). Choose a writable folder.") from None
    try:
        output.finish_swap()
        output.clear_temporary_files()
        output.staging.mkdir()
        output.scratch.mkdir()
        yield output
    except OSError as error:
        raise TokenmillError(
            f"{error.filename or folder}: {error.strerror or error}. Earlier output is untouched. "
            "Free some space or mend the cause, then run the same command to resume."
        ) from error
    finally:
        output.clear_temporary_files()
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
        with contextlib.suppress(OSError):
            for path in created:
                path.rmdir()  # only while empty
