import sys

import pytest
import torch

import torchferry


def test_without_tvm_export_works_and_to_tvm_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm", None)
    assert torchferry.export(torch.relu, torch.ones(2)).verification
    with pytest.raises(torchferry.ExportError, match=r"pip install 'torchferry\[tvm\]'"):
        torchferry.to_tvm(torch.relu, torch.ones(2))
