"""Whatever stops a write, the model at the destination opens and has one export's weights."""

import contextlib
import errno
import io
import itertools
import os
import pathlib
import resource
import shutil
import signal
import tempfile
import warnings
from unittest import mock

import onnx
import pytest
import torch
from harness import assert_same, eager, run
from torch import nn

import torchferry
from torchferry import files
from torchferry.targets.onnx import writer

X = (torch.linspace(-1, 1, 64).reshape(2, 32),)
# Every way in which an export changes the disk.
STEPS = [(os, name) for name in ("replace", "mkdir", "rmdir", "unlink", "chmod")]
STEPS += [(writer, "write"), (shutil, "copyfile"), (pathlib.Path, "write_bytes")]


@pytest.fixture
def models():
    """Their weights have equal sizes, so a mix of the two would open, and give a third answer."""
    return [nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)) for _ in range(2)]


def which(path, models):
    got = run(onnx.load(path), X)[0]
    (found,) = [n for n, model in enumerate(models) if torch.allclose(got, eager(model, X)[0], atol=1e-5)]
    return found


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def stop_at(patch, step, stop):
    count = itertools.count()

    def stepping(function):
        def call(*args, **kwargs):
            if next(count) == step:
                stop()
            return function(*args, **kwargs)

        return call

    for owner, name in STEPS:
        patch.setattr(owner, name, stepping(getattr(owner, name)))


def in_child(work):
    """The exit code of a forked process, or minus its signal."""
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize(("old_pair", "new_pair"), [(True, True), (True, False), (False, True)])
def test_a_kill_at_any_step(tmp_path, models, old_pair, new_pair):
    path = tmp_path / "m.onnx"
    old, new = (torchferry.export(model, X, verify=False) for model in models)
    seen = []
    for step in itertools.count():
        old.save(path, external_data=old_pair)
        assert names(tmp_path) == ["m.onnx", "m.onnx.data"][: 1 + old_pair]

        def work(step=step):
            stop_at(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), signal.SIGKILL))
            new.save(path, external_data=new_pair)

        code = in_child(work)
        seen.append(which(path, models))
        if code != -signal.SIGKILL:
            break
        if not old_pair and not seen[-1]:  # No model names this data file, so no export may remove it.
            files.data_file(path).unlink(missing_ok=True)
    assert code == 0 and seen == sorted(seen) and set(seen[:-1]) == {0, 1}
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"][: 1 + new_pair]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))])
def test_an_error_at_any_step(tmp_path, models, error):
    path = tmp_path / "m.onnx"
    old, new = (torchferry.export(model, X, verify=False, external_data=True) for model in models)
    for step in itertools.count():
        old.save(path)
        assert names(tmp_path) == ["m.onnx", "m.onnx.data"]
        stops = []

        def stop(stops=stops):
            stops.append(True)
            raise error

        with pytest.MonkeyPatch.context() as patch:
            stop_at(patch, step, stop)
            try:
                new.save(path)
            except torchferry.ExportError as raised:
                assert "m.onnx" in str(raised) and "No space left" in str(raised)
            except KeyboardInterrupt:
                pass
        if which(path, models) == 0:
            assert names(tmp_path) == ["m.onnx", "m.onnx.data"]
        if not stops:
            break
    assert step > 8 and which(path, models) == 1


def test_another_export_spares_what_an_interrupted_model_reads(tmp_path, models):
    path = tmp_path / "m.onnx"
    torchferry.export(models[0], X, path, external_data=True)

    def work():
        replace = os.replace
        os.replace = lambda *paths: (replace(*paths), os._exit(3))
        torchferry.export(models[1], X, path, external_data=True, verify=False)

    assert in_child(work) == 3
    torchferry.export(models[0], X, tmp_path / "other.onnx")
    assert which(path, models) == 1
    onnx.checker.check_model(path)


def test_a_write_that_the_system_cuts_short(tmp_path, models):
    path = tmp_path / "m.onnx"
    torchferry.export(models[0], X, path, external_data=True)

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        with pytest.raises(torchferry.ExportError, match=r"m\.onnx.*File too large"):
            torchferry.export(models[1], X, path, external_data=True)
        with pytest.raises(torchferry.ExportError, match=r"File too large.*TMPDIR"):
            torchferry.export(models[1], X)

    assert in_child(work) == 0
    assert which(path, models) == 0 and names(tmp_path) == ["m.onnx", "m.onnx.data"]


def test_a_file_object_gets_all_or_the_error_is_raised(models):
    class Slow(io.BytesIO):
        def write(self, data):
            return super().write(data[:1000])

    class Full(io.BytesIO):
        def flush(self):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    result = torchferry.export(models[0], X, file := Slow())
    assert_same(run(onnx.load_from_string(file.getvalue()), X), eager(models[0], X))
    with pytest.raises(torchferry.ExportError, match="No space left"):
        result.save(Full())
    file.close()
    with pytest.raises(torchferry.ExportError, match="closed"):
        result.save(file)


@pytest.mark.parametrize("pair", [False, True])
def test_files_that_belong_together_are_replaced_together(tmp_path, models, pair):
    paths = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for n, stop in [(0, False), (1, True), (1, False)]:
        with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as held:
            for path in paths:
                torchferry.export(models[n], X, files.Together(path, held), external_data=pair, verify=False)
            if stop:
                raise KeyboardInterrupt
        assert [which(path, models) for path in paths] == [n - stop] * 2 and len(names(tmp_path)) == 2 + 2 * pair


def test_no_file_is_replaced_until_there_is_room_for_all(tmp_path, models, monkeypatch):
    paths = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for path in paths:
        torchferry.export(models[0], X, path, external_data=True, verify=False)
    copiers = [shutil.copyfile, mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left"))]
    monkeypatch.setattr(shutil, "copyfile", lambda *paths: copiers.pop(0)(*paths))
    with pytest.raises(torchferry.ExportError, match="No space left"), contextlib.ExitStack() as held:
        for path in paths:
            torchferry.export(models[1], X, files.Together(path, held), external_data=True, verify=False)
    assert [which(path, models) for path in paths] == [0, 0] and len(names(tmp_path)) == 4


def test_a_read_only_folder(models):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "m.onnx")
        torchferry.export(models[0], X, path)
        new = torchferry.export(models[1], X, verify=False)
        path.parent.chmod(0o555)

        def work():
            if not os.getuid():  # Root writes anywhere.
                os.setuid(65534)
            with pytest.raises(torchferry.ExportError, match=r"m\.onnx.*read-only"):
                new.save(path)

        assert in_child(work) == 0
        path.parent.chmod(0o700)
        assert which(path, models) == 0 and names(path.parent) == ["m.onnx"]


def test_only_our_own_files_are_removed(tmp_path, models):
    path = tmp_path / "m.onnx"
    proto = torchferry.export(models[0], X).model_proto
    proto.producer_name = "another"
    onnx.save(proto, path, save_as_external_data=True, location="m.onnx.data")
    (tmp_path / ".torchferry-draft-my_notes").mkdir()
    (tmp_path / ".torchferry-draft-my_notes" / "draft").write_text("mine")
    for _ in range(2):
        torchferry.export(models[1], X, path)
    assert names(tmp_path) == [".torchferry-draft-my_notes", "m.onnx", "m.onnx.data"]
    assert (tmp_path / ".torchferry-draft-my_notes" / "draft").read_text() == "mine"


def test_a_running_export_keeps_its_folder(tmp_path, models):
    with files.staged(tmp_path / "slow.onnx") as draft:
        draft.write_text("slow")
        torchferry.export(models[0], X, tmp_path / "m.onnx")
    assert names(tmp_path) == ["m.onnx", "slow.onnx"]


def test_a_folder_in_place_of_the_data_file(tmp_path, models):
    torchferry.export(models[0], X, tmp_path / "m.onnx")
    (tmp_path / "m.onnx.data").mkdir()
    with pytest.raises(torchferry.ExportError, match=r"m\.onnx\.data.*is a folder"):
        torchferry.export(models[1], X, tmp_path / "m.onnx", external_data=True)
    assert which(tmp_path / "m.onnx", models) == 0


def test_a_name_that_onnx_cannot_hold(tmp_path, models):
    with pytest.raises(torchferry.ExportError, match="UTF-8"):
        torchferry.export(models[0], X, os.fsencode(tmp_path) + b"/\xff.onnx", external_data=True, verify=False)


def test_a_file_object_leaves_no_temporary_files(tmp_path, models, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    torchferry.export(models[0], X, file := io.BytesIO())
    assert_same(run(onnx.load_from_string(file.getvalue()), X), eager(models[0], X))
    assert not names(tmp_path)
