"""What the tests share: export a function, run the file in ONNX Runtime, and compare it with eager PyTorch."""

import copy
import functools
import io

import onnx
import onnxruntime
import pytest
import torch
from torch.utils import _pytree as pytree

import torchferry

OPSETS = (9, 11, 13, 18, 23)
OLDER_TORCH = torch.__version__ < "2.14"
newest_torch = pytest.mark.skipif(OLDER_TORCH, reason="names operators that are new in torch 2.14")
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-6}


def exported(model, args, **options):
    """The checked ModelProto. Verification is off, so that a wrong graph shows as wrong and not as refused."""
    file = io.BytesIO()
    torchferry.export(model, args, file, **{"verify": False} | options)
    proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    return proto


def operators(proto):
    return [node.op_type for node in proto.graph.node]


def all_operators(graph):
    """Those of subgraphs too."""
    inner = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return [node.op_type for node in graph.node] + [op for subgraph in inner for op in all_operators(subgraph)]


def _real(tensor):
    tensor = torch.as_tensor(tensor).detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@functools.lru_cache(maxsize=1)
def _session(data):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(data, options)


def run(proto, args):
    session = _session(proto.SerializeToString())
    tensors = [_real(x).contiguous() for x in pytree.tree_leaves(args) if torch.is_tensor(x)]
    arrays = [(x.view(torch.int16) if x.dtype is torch.bfloat16 else x).numpy() for x in tensors]
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    ports = zip(proto.graph.input, arrays, strict=False)
    feeds = {port.name: wrap(array, port.type.tensor_type.elem_type) for port, array in ports}
    if any(port.type.HasField("sequence_type") for port in proto.graph.output):
        return [torch.from_numpy(y) for y in pytree.tree_leaves(session.run(None, feeds))]
    results = session.run_with_ort_values(None, feeds)
    bfloat16 = onnx.TensorProto.BFLOAT16
    return [
        torch.from_dlpack(y).clone() if y.element_type() == bfloat16 else torch.from_numpy(y.numpy().copy())
        for y in results
    ]


def eager(model, args):
    with torch.no_grad():
        return [_real(y).clone() for y in pytree.tree_leaves(model(*copy.deepcopy(args))) if y is not None]


def assert_same(got, want):
    assert len(got) == len(want)
    for a, b in zip(got, want, strict=True):
        tolerance = TOLERANCES.get(b.dtype, 1e-4) if b.is_floating_point() else 0
        torch.testing.assert_close(
            a, b, rtol=10 * tolerance if b.dtype is torch.float32 else tolerance, atol=tolerance, equal_nan=True
        )


def axes_that_differ(example, others):
    """Axes that change in step share a name."""
    names = {}

    def axes(*tensors):
        if not torch.is_tensor(tensors[0]):
            return None
        sizes = enumerate(zip(*(x.shape for x in tensors), strict=True))
        return {axis: names.setdefault(run, f"d{len(names)}") for axis, run in sizes if len(set(run)) > 1}

    return tuple(map(axes, example, *others))


def check(model, example, *others, opset=20, **options):
    """Export on the first tuple of arguments and compare on all. Axes on which they differ are dynamic."""
    example, *others = (args if isinstance(args, tuple) else (args,) for args in (example, *others))
    options.setdefault("dynamic_shapes", axes_that_differ(example, others))
    proto = exported(model, example, opset_version=opset, **options)
    assert proto.opset_import[0].version == opset
    for args in (example, *others):
        assert_same(run(proto, args), eager(model, args))
    return proto
