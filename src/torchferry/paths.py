"""Paths that the user gives, checked so that an error names the cause."""

from __future__ import annotations

import os
from pathlib import Path

from torchferry.errors import ExportError


def expanded(path: str | bytes | os.PathLike[str]) -> Path:
    """With the home folder for `~`. An unknown user's `~name` stays, as in a shell."""
    return Path(os.path.expanduser(os.fsdecode(path)))


def regular_file(path: Path) -> Path:
    """Anything else, such as a pipe that would never end, is refused."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ExportError(f"{str(path)!r} is not a regular file.")
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except (FileNotFoundError, ValueError):  # No file's name holds a NUL.
        raise ExportError(f"{str(path)!r} does not exist.") from None
    except OSError as error:
        raise ExportError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    if not start:
        raise ExportError(f"{str(path)!r} is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise ExportError(f"{str(path)!r} is only a Git LFS pointer. Run: git lfs pull")
    return path
