"""Put finished files in place, so that a failed or killed export leaves a model that opens."""

from __future__ import annotations

import contextlib
import errno
import io
import mmap
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

from torchferry.errors import ExportError, WrongArgument, is_text
from torchferry.paths import expanded
from torchferry.targets.onnx import wire

Destination: TypeAlias = str | os.PathLike[str] | IO[bytes] | None
# Writes the drafted model again to a path, with another location for its data file.
Redirect: TypeAlias = Callable[[Path, str], None]

_PREFIX = ".torchferry-draft-"
_OWNER = "destination"  # A file in each staging folder, with the name of the model that it is for.
_LONGEST_WAIT = 5  # Seconds. Another program may hold a lock on the user's folder for good.


@dataclass
class Together(os.PathLike[str]):
    """A path for one of several files that belong together. None is put in place until `held` ends without an error."""

    path: Path
    held: contextlib.ExitStack

    def __fspath__(self) -> str:
        return str(self.path)


def path_of(destination: Any) -> Path | None:
    """The regular file that a destination names, or None for a file object or no destination."""
    if isinstance(destination, str | bytes | os.PathLike):
        text = os.fsdecode(destination)
        real = text if "\0" in text else os.path.realpath(expanded(text))
        if not is_text(real):
            raise WrongArgument(f"Cannot write {real!r}: ONNX needs a path that is valid UTF-8.")
        if text.endswith(("/", os.sep)) or (os.path.lexists(real) and not os.path.isfile(real)):
            raise WrongArgument(f"Cannot write {text!r}: it is a folder or a device. Name a file.")
        if not os.path.isdir(folder := os.path.dirname(real)):
            raise WrongArgument(f"Cannot write {real!r}: its folder does not exist.")
        if not os.access(folder, os.W_OK):
            raise WrongArgument(f"Cannot write {real!r}: its folder is read-only.")
        return Path(real)
    if destination is not None and (isinstance(destination, io.TextIOBase) or not hasattr(destination, "write")):
        raise WrongArgument(f"f must be a path or a file opened with 'wb', not {type(destination).__name__}.")
    if getattr(destination, "closed", False):
        raise WrongArgument("f is a file that has been closed.")
    return None


def data_file(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


@contextlib.contextmanager
def scratch(beside: Path | None = None) -> Iterator[Path]:
    """Yield an empty folder, and remove it afterwards. One that a kill leaves behind, a later export removes."""
    parent = beside.parent if beside else Path(tempfile.gettempdir())
    with contextlib.ExitStack() as held:
        with _locked(parent, _LONGEST_WAIT) as alone:
            if alone:
                _sweep(parent)
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            held.enter_context(_locked(folder))
            held.callback(_discard, folder)
        (folder / _OWNER).write_bytes(os.fsencode(beside.name if beside else ""))
        (folder / "draft").mkdir()
        yield folder / "draft"


@contextlib.contextmanager
def staged(destination: Destination, redirect: Redirect | None = None) -> Iterator[Path]:
    """Yield a path in a new folder. If no error comes, what was written there goes to the destination."""
    path = path_of(destination)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_writing(repr(str(path)) if path else f"a draft of the model in {tempfile.gettempdir()!r}"))
        draft = stack.enter_context(scratch(path)) / (path.name if path else "model.onnx")
        yield draft
        if path:
            stack.enter_context(_committing(draft, path, redirect))
        elif destination is not None:
            _copy(draft, destination)
        if isinstance(destination, Together):
            destination.held.push(stack.pop_all())


@contextlib.contextmanager
def _writing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(f"Cannot write {what}: {error.strerror or error}.") from error


@_writing("the model to f")
def _copy(draft: Path, file: Any) -> None:
    with draft.open("rb") as source:
        while piece := source.read(2**20):
            # An unbuffered file on a full disk takes a part, and raises an error only at the next write.
            while (taken := file.write(piece)) is not None and 0 < taken < len(piece):
                piece = piece[taken:]
    getattr(file, "flush", lambda: None)()


@contextlib.contextmanager
def _committing(draft: Path, path: Path, redirect: Redirect | None) -> Iterator[None]:
    """Prepare, and rename at the block's end. After each rename the model at `path` opens with its own weights."""
    moves = [(file, path.with_name(file.name)) for file in sorted(draft.parent.iterdir(), key=draft.__eq__)]
    for _, target in moves:
        if target.is_dir():
            raise OSError(errno.EISDIR, f"{target.name!r} is a folder")
    paired = data_file(draft).exists()
    if redirect and paired and _refers(path, data_file(path).name):
        # Two files cannot be renamed at once, so a model that reads a copy of the new data stands in meanwhile.
        # A hard link would be cheaper, but onnx and ONNX Runtime refuse to open one.
        folder = draft.parent.parent
        shutil.copyfile(data_file(draft), folder / "interim.data")
        shutil.copymode(path.parent, folder)
        redirect(folder / "interim", f"{folder.name}/interim.data")
        moves.insert(0, (folder / "interim", path))
    for file, target in moves:
        if target.exists():
            shutil.copymode(target, file)
    yield
    with _locked(path.parent, _LONGEST_WAIT) as alone:
        stale = redirect and not paired and _refers(path, data_file(path).name, only_ours=True)
        for file, target in moves:
            file.replace(target)
        if stale:
            with contextlib.suppress(OSError):
                data_file(path).unlink()
        if alone:
            _sweep(path.parent)


def _refers(model: Path, name: str, *, only_ours: bool = False) -> bool:
    """Whether the model may keep weights in this file or folder beside it. With `only_ours`, whether it surely does."""
    if not (model.is_file() and model.stat().st_size and (model.parent / name).exists()):
        return False
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        if only_ours:
            return wire.PRODUCER in contents[:32] and contents.find(wire.location_entry(name)) >= 0
        return contents.find(os.fsencode(name)) >= 0


def _sweep(parent: Path) -> None:
    """Remove the staging folders of exports that were killed. A living export holds a lock on its own."""
    for folder in parent.glob(f"{_PREFIX}{'?' * 8}"):
        with _locked(folder) as abandoned, contextlib.suppress(OSError):
            if abandoned and not folder.is_symlink() and folder.stat().st_uid == os.getuid():
                _discard(folder)


def _discard(folder: Path) -> None:
    """Remove a staging folder, unless its model still reads from it. Without our mark, only an empty one goes."""
    with contextlib.suppress(OSError):
        if (owner := folder / _OWNER).exists():
            model = folder.parent / os.fsdecode(owner.read_bytes())
            if (folder / "interim.data").exists() and _refers(model, folder.name):
                return
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(folder / "draft")
            for name in ("interim", "interim.data", _OWNER):
                (folder / name).unlink(missing_ok=True)
        folder.rmdir()


@contextlib.contextmanager
def _locked(folder: Path, patience: float = 0) -> Iterator[bool]:
    """Yield whether we got the folder's lock, which ends with the process. Windows and some shares have none."""
    with contextlib.ExitStack() as held:
        got = False
        if sys.platform != "win32":
            import fcntl

            deadline = time.monotonic() + patience
            with contextlib.suppress(OSError):
                held.callback(os.close, handle := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                while not got:
                    try:
                        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        got = True
                    except BlockingIOError:
                        if time.monotonic() >= deadline:
                            break
                        time.sleep(0.005)
        yield got
