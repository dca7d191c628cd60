"""An export keeps to itself: other threads do not notice it, and nothing of it is left afterwards."""

import gc
import itertools
import linecache
import queue
import signal
import sys
import threading
import weakref

import pytest
import torch
from harness import assert_same, check, exported, run
from torch import nn

import torchferry

R = torch.randn
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Controlled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        for t in range(len(x)):
            x = x + self.layer(x[t]).tanh()
        if x.sum() > 0:
            x = x * 2
        return x


def answers():
    return (
        torch.onnx.is_in_onnx_export(),
        torch.compiler.is_exporting(),
        torch.compiler.is_compiling(),
        not torch.backends.mha.get_fastpath_enabled(),
    )


def test_another_thread_runs_the_same_model_as_ever():
    model, x, seen = Controlled().eval(), R(5, 3), queue.SimpleQueue()
    want = model(x)

    def elsewhere():
        y = model(x)
        seen.put((answers(), type(y), y.requires_grad, y.data.tolist() == want.tolist()))

    def visit(*_):
        if threading.current_thread() is threading.main_thread():
            (thread := threading.Thread(target=elsewhere)).start()
            thread.join()

    with model.layer.register_forward_hook(visit):
        proto = exported(model, R(2, 3), dynamic_shapes=[{0: "n"}], verify=True)
    assert {seen.get() for _ in range(seen.qsize())} == {((False,) * 4, torch.Tensor, True, True)}
    assert_same(run(proto, x), [want.detach()])


def torch_state():
    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, nn.Module, torch.ScriptMethod)
    functions = (torch.cond, torch.compiler.is_exporting, Controlled.forward)
    return (
        [dict(vars(kind)) for kind in kinds],
        [(function.__code__, dict(vars(function))) for function in functions],
        (answers(), torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), signal.getsignal(signal.SIGINT)),
        (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        (len(nn.modules.module._global_forward_hooks), len(nn.modules.module._global_forward_pre_hooks)),
    )


def test_ctrl_c_while_any_block_starts_or_ends_leaves_torch_as_it_was():
    model, x = Controlled().eval(), R(2, 3)

    def export_until(stop):
        calls = itertools.count()

        def trace(frame, event, _):
            if (
                frame.f_back.f_code.co_name in ("__enter__", "__exit__")
                and signal.getsignal(signal.SIGINT) is not usual
            ) and next(calls) == stop:
                signal.raise_signal(signal.SIGINT)

        sys.settrace(trace)
        try:
            torchferry.export(model, x, verify=False)
        finally:
            sys.settrace(tracer)
        return next(calls)

    usual, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    count = min(export_until(None) for _ in range(2))
    before = torch_state()
    for stop in range(0, count, count // 40):
        with pytest.raises(KeyboardInterrupt):
            export_until(stop)
        assert torch_state() == before
    check(model, x, R(5, 3))


@pytest.mark.parametrize("where", ["forward", "hook", "translation"])
def test_an_export_inside_another_is_refused(where):
    def inner(*_):
        torchferry.export(torch.relu, R(2))

    model, options = (
        nn.Tanh(),
        {"custom_translation_table": {torch.ops.aten.tanh: inner} if where == "translation" else {}},
    )
    if where == "hook":
        model.register_forward_hook(inner)
    before = torch_state()
    with pytest.raises(torchferry.ExportError, match="inside another"):
        torchferry.export(inner if where == "forward" else model, R(2), **options)
    assert torch_state() == before


@pytest.mark.parametrize("convert", [lambda model: model, torch.jit.script], ids=["eager", "scripted"])
def test_nothing_holds_the_model_afterwards(convert):
    model = Controlled()
    weight = weakref.ref(model.layer.weight)
    exported(convert(model), R(2, 3), dynamic_shapes=[{0: "n"}], verify=True)
    del model
    while gc.collect():
        pass
    assert weight() is None
    assert not [file for file in linecache.cache if "<graph" in file]
