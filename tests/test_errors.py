"""A failed export names each blocker's line, and leaves nothing behind."""

import logging
import pickle
import random

import numpy as np
import pytest
import torch
from harness import check, operators
from torch import nn

import torchferry
from torchferry import ExportError

R = torch.randn


class Head(nn.Module):
    def forward(self, x):
        y = torch.linalg.eigvals(x).real
        z = torch.from_numpy(np.tanh(x.numpy()))
        return y + z + x.view(torch.int32)


def test_every_blocker_is_listed_with_its_line():
    with pytest.raises(ExportError) as failure:
        torchferry.export(nn.Sequential(nn.ReLU(), Head()), R(3, 3), opset_version=11)
    first = Head.forward.__code__.co_firstlineno
    blockers = {blocker.origin.line - first: blocker for blocker in failure.value.blockers}
    assert sorted(blockers) == [1, 2, 3]
    assert {(b.origin.file, b.origin.function, b.origin.module) for b in blockers.values()} == {
        (__file__, "Head.forward", "1")
    }
    assert "eigenvalues" in blockers[1].cause
    assert "numpy" in blockers[2].cause
    assert "opset_version=26" in blockers[3].remedy
    text = str(pickle.loads(pickle.dumps(failure.value)))
    assert text.startswith("3 things block this export at opset 11")
    assert "    y = torch.linalg.eigvals(x).real\n" in text
    assert len(text.splitlines()) < 24


def test_what_no_output_uses_blocks_nothing():
    check(lambda x: (torch.linalg.eigvals(x), x + 1)[1], R(3, 3))


def test_numpy_on_constants_is_fine():
    table = torch.arange(3.0)
    check(lambda x: x * torch.from_numpy(np.exp(table.numpy()) + (table * 2).numpy()) + sum(table.tolist()), R(3))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * random.random(),
        lambda x: x + torch.tensor(np.random.rand(2)),
        lambda x: torch.tensor(np.asarray(x) * 2),
        lambda x: x * float(f"{x.sum():.2f}"),
        lambda x: x * int(str(x.shape[0])),
        lambda x: x * len(str(x)),
        lambda x: torch.tensor(np.from_dlpack(x)),
    ],
)
def test_nothing_is_frozen_silently(model):
    with pytest.raises(ExportError):
        torchferry.export(model, R(2), dynamic_shapes=[{0: "n"}], verify=False)


def test_messages_freeze_nothing(capsys):
    def model(x):
        print(x.shape, x, f"{x.sum():.1f} over {len(x):3d}")
        logging.getLogger(__name__).warning("%s rows", x.shape[0])
        message = f"bad shape {x.shape}"
        torch._assert(x.shape[1] == 2, message)
        return x + 1

    assert operators(check(model, torch.ones(3, 2), R(5, 2))) == ["Add"]
    assert "6.0 over   3" in capsys.readouterr().out


def test_a_failed_export_leaves_the_old_file_and_no_other(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(b"old")
    for model in (Head(), lambda x: x + torch.onnx.is_in_onnx_export()):
        with pytest.raises(ExportError):
            torchferry.export(model, R(3, 3), path)
        assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("m.onnx", b"old")]


def test_inputs_that_contain_themselves_are_refused():
    loop = [R(2)]
    loop.append(loop)
    with pytest.raises(ExportError, match="64 deep"):
        torchferry.export(lambda items: items[0], (loop,))
