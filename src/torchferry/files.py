"""Put finished files in place, so that a failed export leaves what was there."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

from torchferry.errors import ExportError

Destination: TypeAlias = str | os.PathLike[str] | IO[bytes] | None


def path_of(destination: Any) -> Path | None:
    """The regular file that a destination names, or None for a file object or no destination."""
    if isinstance(destination, str | bytes | os.PathLike):
        path = Path(os.fsdecode(destination)).expanduser().resolve()
        if not path.parent.is_dir():
            raise ExportError(f"Cannot write {str(path)!r}: its folder does not exist.")
        if path.exists() and not path.is_file():
            raise ExportError(
                f"Cannot write {str(path)!r}: it is a folder or a device. Name a file, or pass a file object."
            )
        return path
    if destination is not None and (isinstance(destination, io.TextIOBase) or not hasattr(destination, "write")):
        raise ExportError(f"f must be a path or a file opened with 'wb', not {type(destination).__name__}.")
    return None


@contextlib.contextmanager
def staged(destination: Destination) -> Iterator[Path]:
    """Yield a path in a new folder. If no error comes, what was written there goes to the destination."""
    path = path_of(destination)
    try:
        with tempfile.TemporaryDirectory(prefix=".torchferry-", dir=path and path.parent) as folder:
            draft = Path(folder, path.name if path else "model.onnx")
            yield draft
            if path:
                for file in sorted(Path(folder).iterdir(), key=draft.__eq__):  # The model goes last.
                    target = path.with_name(file.name)
                    if target.exists():
                        shutil.copymode(target, file)
                    file.replace(target)
            elif destination is not None:
                with draft.open("rb") as source:
                    shutil.copyfileobj(source, destination)  # type: ignore[arg-type]
    except OSError as error:
        raise ExportError(f"Cannot write {str(path or 'the model')!r}: {error.strerror or error}.") from error
