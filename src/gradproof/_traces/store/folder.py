"""The folder of a trace: its file names, its JSON files, and making or clearing it."""

import contextlib
import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from gradproof._report import GradproofError

FORMAT, VERSION = "gradproof-trace", 3
MANIFEST, INDEX = "trace.json", "step.json"
MAX_JSON_BYTES = 2**27
MAX_RANKS = 2**20

_STEP = re.compile(r"step-([0-9]{6,18})(\.partial)?")
_RANK = re.compile(r"rank-([0-9]{5,7})")


class Seat(NamedTuple):
    """Which of a run's processes this is."""

    rank: int = 0
    size: int = 1


def as_path(path: Any, what: str) -> Path:
    """A path that the user gave."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise GradproofError(f"{what} must be a path, not {path!r:.60}.")
    return Path(os.path.expanduser(path))


def rank_folder(root: Path, seat: Seat) -> Path:
    """Where one process keeps its steps."""
    return root if seat.size == 1 else root / f"rank-{seat.rank:05d}"


def rank_numbers(root: Path) -> list[int]:
    """The ranks that have a folder."""
    return sorted(int(match[1]) for name in os.listdir(root) if (match := _RANK.fullmatch(name)))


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


def require_free(root: Path, overwrite: bool, seat: Seat) -> None:
    """Refuse a path at which something could be lost. The other ranks of this run may have been there already."""
    try:
        # Each look may be overtaken by another rank, so the order follows `create`: folder, draft, manifest.
        if not os.path.lexists(root):
            return
        if root.is_dir() and all(name.startswith(f".{MANIFEST}.") for name in os.listdir(root)):
            return
        is_trace = root.is_dir() and _names_format(root / MANIFEST)
        shared = (
            is_trace and seat.size > 1 and f'"ranks": {seat.size}}}' in (root / MANIFEST).read_text(errors="replace")
        )
    except OSError as error:
        raise GradproofError(f"Cannot record into {root}: {error.strerror}. Choose another path.") from error
    if not is_trace:
        raise GradproofError(f"{root} exists and is not a trace, so it is never overwritten. Choose another path.")
    if not overwrite and not (shared and not os.path.lexists(rank_folder(root, seat))):
        raise GradproofError(
            f"{root} already holds a trace. Choose another path, or replace it with overwrite=True (--overwrite)."
        )


def create(root: Path, detail: str, overwrite: bool, seat: Seat) -> None:
    """Make an empty trace. Files that are not the old trace's own stay.

    Ranks do this without waiting for one another: each clears its own folder, and the first what belongs to none.
    """
    require_free(root, overwrite, seat)
    manifest = {"format": FORMAT, "version": VERSION, "detail": detail}
    if seat.size > 1:
        manifest["ranks"] = seat.size
    own, draft = rank_folder(root, seat), root / f".{MANIFEST}.{seat.rank}"
    try:
        root.mkdir(parents=True, exist_ok=True)
        if not seat.rank:
            _remove_orphans(root, seat.size)
        draft.unlink(missing_ok=True)
        draft.write_text(json.dumps(manifest) + "\n")
        draft.replace(root / MANIFEST)
        if own != root:
            _remove_steps(own)
            own.mkdir(exist_ok=True)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise GradproofError(f"Cannot record into {root}: {error.strerror}. Choose another path.") from error


def release_if_empty(root: Path) -> None:
    """Take the manifest out of a trace that holds nothing else, so that the next attempt finds the path free."""
    with contextlib.suppress(OSError):
        if os.listdir(root) == [MANIFEST]:
            (root / MANIFEST).unlink()


def read_manifest(root: Path) -> tuple[str, int]:
    """Check the manifest. Returns whether the trace is "full" or a "sketch", and its number of ranks."""
    path = root / MANIFEST
    manifest = _parse(root, path)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise GradproofError(f"{path} was not written by gradproof. Give a folder that gp.record made.")
    version, detail, ranks = manifest.get("version"), manifest.get("detail"), manifest.get("ranks", 1)
    if type(version) is int and version > VERSION:
        raise GradproofError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade gradproof."
        )
    if type(version) is not int or version < 1 or detail not in ("full", "sketch"):
        raise damaged(path, "it has no valid version and detail")
    if type(ranks) is not int or not 0 < ranks <= MAX_RANKS:
        raise damaged(path, f"its number of ranks is not from 1 to {MAX_RANKS:,}")
    if version < VERSION and (version == 2) != (ranks > 1):
        raise damaged(path, "its version does not fit its number of ranks")
    return str(detail), ranks


def write_index(path: Path, data: dict[str, Any]) -> None:
    """Write JSON with a checksum of its contents."""
    text = _compact(data)
    path.write_text(f'{{"crc32":{_crc(text)},"data":{text}}}\n', encoding="ascii")


def read_index(root: Path, path: Path) -> dict[str, Any]:
    """What `write_index` wrote. A change of layout or line ends does no harm."""
    found = _parse(root, path)
    try:
        intact = (
            isinstance(found, dict)
            and isinstance(found.get("data"), dict)
            and found.get("crc32") == _crc(_compact(found["data"]))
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


def _crc(text: str) -> int:
    return zlib.crc32(text.encode())


def _names_format(manifest: Path) -> bool:
    if not manifest.is_file():
        return False
    with manifest.open("rb") as file:
        return f'"{FORMAT}"'.encode() in file.read(4096)


def _remove_orphans(root: Path, size: int) -> None:
    """Remove the old steps that belong to no rank of a run of this size."""
    _remove_steps(root)
    for old in [root / f"rank-{n:05d}" for n in rank_numbers(root) if n >= size or size == 1]:
        _remove_steps(old)
        with contextlib.suppress(OSError):  # it holds other files, which stay
            old.rmdir()


def _remove_steps(home: Path) -> None:
    if home.is_symlink() and _RANK.fullmatch(home.name):
        home.unlink()
    if not home.is_dir():
        return
    for entry in home.iterdir():
        if _STEP.fullmatch(entry.name) and entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif _STEP.fullmatch(entry.name):
            entry.unlink()
