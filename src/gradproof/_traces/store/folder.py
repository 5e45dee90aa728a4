"""The folder of a trace: its file names, its JSON files, and making or clearing it."""

import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

from gradproof._report import GradproofError

FORMAT, VERSION = "gradproof-trace", 1
MANIFEST, INDEX = "trace.json", "step.json"
MAX_JSON_BYTES = 2**27

_STEP = re.compile(r"step-([0-9]{6,18})(\.partial)?")


def as_path(path: Any, what: str) -> Path:
    """A path that the user gave."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise GradproofError(f"{what} must be a path, not {path!r:.60}.")
    return Path(os.path.expanduser(path))


def step_folder(root: Path, number: int) -> Path:
    """Where a finished step is."""
    return root / f"step-{number:06d}"


def shard_file(folder: Path, number: int) -> Path:
    """One of a step's files of tensors."""
    return folder / f"{number}.safetensors"


def step_numbers(root: Path) -> list[int]:
    """The finished steps."""
    found = (_STEP.fullmatch(name) for name in os.listdir(root))
    return sorted({int(match[1]) for match in found if match and not match[2]})


def require_free(root: Path, overwrite: bool) -> None:
    """Refuse a path at which something could be lost."""
    try:
        if not os.path.lexists(root) or (root.is_dir() and not os.listdir(root)):
            return
        is_trace = root.is_dir() and _names_format(root / MANIFEST)
    except OSError as error:
        raise GradproofError(f"Cannot record into {root}: {error.strerror}. Choose another path.") from error
    if not is_trace:
        raise GradproofError(f"{root} exists and is not a trace, so it is never overwritten. Choose another path.")
    if not overwrite:
        raise GradproofError(
            f"{root} already holds a trace. Choose another path, or replace it with overwrite=True (--overwrite)."
        )


def create(root: Path, detail: str, overwrite: bool) -> None:
    """Make an empty trace. Files that are not the old trace's own stay."""
    require_free(root, overwrite)
    try:
        root.mkdir(parents=True, exist_ok=True)
        for entry in root.iterdir():
            if _STEP.fullmatch(entry.name):
                _remove_step(entry)
        (root / MANIFEST).unlink(missing_ok=True)
        (root / MANIFEST).write_text(json.dumps({"format": FORMAT, "version": VERSION, "detail": detail}) + "\n")
    except OSError as error:
        raise GradproofError(f"Cannot record into {root}: {error.strerror}. Choose another path.") from error


def read_detail(root: Path) -> str:
    """Check the manifest, and return whether the trace is "full" or a "sketch"."""
    path = root / MANIFEST
    manifest = _parse(root, path)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise GradproofError(f"{path} was not written by gradproof. Give a folder that gp.record made.")
    version, detail = manifest.get("version"), manifest.get("detail")
    if type(version) is int and version > VERSION:
        raise GradproofError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade gradproof."
        )
    if type(version) is not int or version < 1 or detail not in ("full", "sketch"):
        raise damaged(path, "it has no valid version and detail")
    return str(detail)


def write_index(path: Path, data: dict[str, Any]) -> None:
    """Write JSON with a checksum of its contents."""
    path.write_text(f'{{"crc32":{_crc(data)},"data":{_compact(data)}}}\n', encoding="ascii")


def read_index(root: Path, path: Path) -> dict[str, Any]:
    """What `write_index` wrote. A change of layout or line ends does no harm."""
    found = _parse(root, path)
    try:
        intact = (
            isinstance(found, dict)
            and isinstance(found.get("data"), dict)
            and found.get("crc32") == _crc(found["data"])
        )
    except (ValueError, RecursionError):
        intact = False
    if not intact:
        raise damaged(path, "its checksum does not match")
    data: dict[str, Any] = found["data"]
    return data


def require_inside(root: Path, path: Path) -> None:
    """A trace reads only regular files within its own folder."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
        raise GradproofError(f"{path} is a link that leads out of the trace. Copy the trace with its links resolved.")
    if not os.path.isfile(path):
        raise damaged(path, "it is not a file" if os.path.lexists(path) else "it is missing")


def damaged(path: Path, reason: object) -> GradproofError:
    """The error for a file that cannot be used."""
    return GradproofError(
        f"Cannot read {path}: {str(reason).rstrip('.')[:300]}. Copy it again, or record the run again."
    )


def _parse(root: Path, path: Path) -> Any:
    require_inside(root, path)
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise GradproofError(
                f"{path} is larger than {MAX_JSON_BYTES // 2**20} MiB. Record fewer sites with include=."
            )
        return json.loads(path.read_bytes())
    except OSError as error:
        raise damaged(path, error.strerror) from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, "it is cut short or is not JSON") from error


def _compact(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def _crc(data: Any) -> int:
    return zlib.crc32(_compact(data).encode())


def _names_format(manifest: Path) -> bool:
    if not manifest.is_file():
        return False
    with manifest.open("rb") as file:
        return f'"{FORMAT}"'.encode() in file.read(4096)


def _remove_step(folder: Path) -> None:
    if folder.is_dir() and not folder.is_symlink():
        shutil.rmtree(folder)
    else:
        folder.unlink()
