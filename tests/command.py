"""Run the `torchferry` command in this process."""

import contextlib
import io
import json
import sys
from typing import NamedTuple
from unittest import mock

import onnxruntime
import pytest
import torch

from torchferry.cli.app import app


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)


def run(*arguments, code=0):
    """Fails unless the command exits with `code` and shows no traceback."""
    out, err = io.StringIO(), io.StringIO()
    kept = mock.patch.multiple(sys, path=sys.path[:], argv=sys.argv[:], dont_write_bytecode=sys.dont_write_bytecode)
    with kept, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ended:
        app(list(map(str, arguments)), prog_name="torchferry")
    ran = Ran(ended.value.code, out.getvalue(), err.getvalue())
    assert ran.code == code and "Traceback" not in ran.err, f"exit {ran.code}\n{ran.out}\n{ran.err}"
    return ran


def refusal(*arguments):
    """The message for a user's error."""
    ran = run(*arguments, code=2)
    assert ran.out == "" and len(ran.err.splitlines()) < 12
    return ran.err


def outputs(path, **inputs):
    """What the file gives in ONNX Runtime, by name."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    results = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {port.name: torch.from_numpy(x) for port, x in zip(session.get_outputs(), results, strict=True)}
