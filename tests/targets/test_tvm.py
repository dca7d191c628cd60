import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import assert_same, axes_that_differ, eager
from torch import nn

import torchferry
from torchferry import ExportError

tvm = pytest.importorskip("tvm")
R = torch.randn
SPECIAL = torch.tensor(
    [0.0, -0.0, 1e-20, -0.3, 0.5, 0.7, -3.0, 20.0, 88.5, -95.0, 200.0, -200.0, np.inf, -np.inf, np.nan]
)


def check(model, example, *others, **options):
    """Compile on the first tuple of arguments and compare on all. Axes on which they differ are dynamic."""
    example, *others = (args if isinstance(args, tuple) else (args,) for args in (example, *others))
    options = {"dynamic_shapes": axes_that_differ(example, others), "verify": False} | options
    program = torchferry.to_tvm(model, example, **options)
    for args in (example, *others):
        assert_same(program(*args), eager(model, args))
    return program


def kernels(program):
    return [name.name_hint for name in program.module.get_global_vars()]


@pytest.mark.parametrize(
    ("pool", "shapes"),
    [
        (lambda x: F.max_pool1d(x, 3, 2, return_indices=True), [(2, 17, 9), (1, 17, 4)]),
        (lambda x: F.max_pool2d(x, 3, 2, 1, 2, True, return_indices=True), [(2, 3, 9, 8), (3, 3, 7, 12)]),
        (lambda x: F.max_pool3d(x, 2, return_indices=True), [(1, 2, 4, 6, 5)]),
    ],
)
def test_max_pool_indices_with_ties_and_nan(pool, shapes):
    check(pool, *(R(shape).round().where(torch.rand(shape) > 0.1, torch.nan) for shape in shapes))


def test_unused_indices_cost_nothing():
    program = check(lambda x: F.max_pool2d(x, 2, return_indices=True)[0], R(1, 3, 6, 6))
    assert 'int64")' not in program.module.script()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Conv2d(6, 70, 3, 2, (1, 2), 2),
        lambda: nn.Conv2d(6, 10, (1, 3), padding="same", groups=2, padding_mode="reflect"),
        lambda: nn.Sequential(nn.Conv2d(6, 24, 1), nn.Hardswish(), nn.Conv2d(24, 24, 5, 2, 2, groups=24)),
        lambda: nn.Sequential(nn.Conv2d(6, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64)),
        lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, 1),
        lambda: nn.Sequential(nn.AvgPool2d(3, 2, 1, True), nn.GroupNorm(2, 6), nn.AdaptiveAvgPool2d(1)),
        lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"),
    ],
)
def test_layers_of_images(make):
    check(make().eval(), R(2, 6, 9, 8), R(1, 6, 23, 30), R(3, 6, 6, 5))


@pytest.mark.parametrize("mcpu", ["x86-64", "haswell", None])
def test_deep_product_in_pieces(mcpu):
    from torchferry.targets.tvm import runs_here, target_of

    if mcpu and "x86" not in tvm.target.codegen.llvm_get_system_triple():
        pytest.skip("needs x86")
    target = mcpu and {"kind": "llvm", "mcpu": mcpu}
    if not runs_here(target_of(target)):
        pytest.skip("this CPU is too old")
    model = nn.Sequential(nn.Linear(1536, 100), nn.GELU())
    check(model, R(2, 7, 1536), R(3, 150, 1536), R(1, 1, 1536), R(0, 2, 1536), target=target)


def test_products_broadcast_and_may_be_empty():
    shapes = [((2, 1, m, k), (3, k, n)) for m, k, n in [(4, 5, 6), (1, 70, 130), (9, 0, 3), (20, 3, 1)]]
    check(lambda a, b: (a @ b, b.mT @ a.mT), *((R(a), R(b)) for a, b in shapes))


def test_attention_of_one_query():
    shapes = [[(2, 3, 1, 32), (2, 3, keys, 32), (2, 3, keys, 32)] for keys in (5, 1, 70)]
    check(lambda *qkv: F.scaled_dot_product_attention(*qkv), *(tuple(map(R, three)) for three in shapes))


def test_transformer_layer():
    layer = nn.TransformerEncoderLayer(32, 2, 48, activation="gelu", batch_first=True).eval()
    program = check(layer, R(2, 5, 32), R(1, 37, 32), verify=True)
    assert len(program.verification.inputs) > 1


def test_a_chaotic_model_is_verified_step_by_step():
    def model(x):
        for _ in range(12):
            x = (x.tanh() * 9).sin()
        return x

    assert "Each step matches" in str(torchferry.to_tvm(model, R(40)).verification)


def test_equal_layers_share_their_kernels():
    few, many = (check(nn.Sequential(*(nn.Linear(8, 8) for _ in range(n))), R(2, 8)) for n in (1, 5))
    assert kernels(few) == kernels(many)


def test_functions_at_special_values():
    functions = [
        torch.exp,
        torch.tanh,
        torch.erf,
        torch.sigmoid,
        torch.relu,
        torch.log,
        torch.sign,
        torch.round,
        F.silu,
    ]
    x = torch.cat([SPECIAL, torch.linspace(-6, 6, 1001)])

    def model(x):
        return [*(f(x) for f in functions), x * 0, x != x, x.amax(), x.argmax(), torch.maximum(x, x.flip(0))]

    for got, want in zip(check(model, x)(x), model(x), strict=True):
        torch.testing.assert_close(got, want, rtol=2e-6, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8])
def test_dtypes(dtype):
    def model(x):
        return x @ x.T, (x + 2).sum(1), x.cumsum(0), x.T.flip(0), x > 2, x.float().to(dtype) % 3, x ** x.new_full([], 2)

    check(model, (R(3, 20).abs() * 2).to(dtype), (R(5, 20).abs() * 2).to(dtype))


def test_quantisation():
    scales, zeros = torch.tensor([0.125, 0.5, 0.03125]), torch.tensor([3, 0, -7], dtype=torch.int32)

    def model(x):
        each = torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -128, 127)
        return each, torch.fake_quantize_per_tensor_affine(x, 0.0625, 100, 0, 255)

    check(model, R(2, 3, 20) * 5, R(4, 3, 20) * 5)


def test_sorting_and_sizes_that_depend_on_data():
    def model(x):
        repeated = x.repeat_interleave(x[0, :1].abs().long(), 1), x.repeat_interleave(x[:, 0].abs().long(), 0)
        return x.sort(stable=True), x.topk(2, largest=False)[0], x.nonzero(), x[x > 0].sum(), x.unique(), repeated

    check(model, R(3, 7).round(), R(2, 45).round(), torch.zeros(1, 2))


def test_a_size_that_turns_out_to_be_fixed():
    check(
        lambda x, y: (x.unique(dim=0, return_counts=True), y.unique_consecutive(return_counts=True)), (R(0, 5), R(()))
    )


@pytest.mark.parametrize("make", [nn.GRU, lambda *sizes: nn.LSTM(*sizes, bidirectional=True)])
def test_recurrent_layers_over_many_steps(make):
    check(make(4, 3), R(5, 2, 4), R(3000, 1, 4))


def test_a_counted_loop_is_one_kernel():
    def model(x, rows):
        a, b, kept = x[0], x[0] * 2, x * 0
        for i in range(len(x) - 1):
            a, b = b, a.flip(0) + x[rows[i][None]][0]
            kept = kept + a * i
        return a, b, kept

    program = check(model, *((R(n, 3), torch.randperm(n)) for n in (4, 1, 2, 9)))
    assert "R.call_tir(cls.loop" in program.module.script()
    with pytest.raises(IndexError, match="out of range"):
        program(R(3, 3), torch.tensor([0, 3, 0]))


def test_a_branch_takes_only_the_sizes_that_it_uses():
    def model(x):
        for _ in range(6):
            x = x.sin() if x.sum() > 0 else x.cos()
        return x

    functions = check(model, R(2), R(5)).module.functions_items()
    assert {len(f.params[0].ty.values) for name, f in functions if name.name_hint.startswith("if")} == {1}


def test_attention_to_a_cache_with_few_queries_or_many():
    shapes = [[(1, 2, n, 32), (1, 2, keys, 32), (1, 2, keys, 32)] for n, keys in ((3, 5), (1, 70), (8, 9), (9, 70))]
    check(lambda *qkv: F.scaled_dot_product_attention(*qkv), *(tuple(map(R, three)) for three in shapes))


def test_deep_and_wide_graphs():
    def model(x):
        wide = torch.cat([x + i for i in range(18)])
        for _ in range(520):
            x = x.reshape(-1, 3, 4).transpose(1, 2).reshape(-1, 12)
        return x, wide

    check(model, R(3, 12), R(2, 12))


def test_inputs_and_outputs_at_the_edges():
    def model(x, same, scalar, unused):
        return x, x, x - 2 * same, scalar * 2, torch.ones(2), x.shape[0], x.sum(0), x.softmax(0)

    examples = [R(2, 3), R(0, 3), R(3, 5).T, R(1, 3).expand(4, 3), R(9, 9)[::2, 1::3]]
    names = {"input_names": ['a b/"c"', "ü\n%s", "main", "t"], "dynamic_shapes": [{0: "length %d"}] * 2 + [None] * 2}
    program = check(model, *((x, x, R(()), R(1)) for x in examples), **names)
    assert program(*examples[:1] * 2, np.float32(2), R(1))[3] == 4
    check(lambda: examples[0] * 2, ())


def test_branches_and_loops():
    def model(x):
        y = x * 2
        if x.sum() > 0:
            y = torch.cat([y, y.relu()])
        while y.abs().sum() < 1000:
            y = y * 2 + x.abs().sum()
        return y + 1, x * 3

    check(model, R(3).abs(), -R(5).abs(), R(2).abs() * 1000)


def test_a_long_loop_does_not_overflow_the_stack():
    def model(x):
        while x.sum() < 50_000:
            x = x + 1
        return x

    program = torchferry.to_tvm(model, torch.tensor([49_998.0]), verify=False)
    assert program(torch.zeros(1))[0].item() == 50_000


@pytest.mark.parametrize(
    ("model", "bad"),
    [
        (lambda x, i: x[i], [5, -6, 2**40]),
        (lambda x, i: F.embedding(i, x), [5, -1]),
        (lambda x, i: x.gather(0, i[:, None]), [5, -1]),
        (lambda x, i: x.index_add(0, i, x[:2]), [5]),
        (lambda x, i: x[i, i], [3]),
    ],
)
def test_an_index_out_of_range_raises(model, bad):
    program = check(model, (R(5, 3), torch.tensor([0, 2])))
    for index in bad:
        with pytest.raises(IndexError, match=r"out of range at test_tvm\.py:\d+"):
            program(R(5, 3), torch.tensor([0, index]))


def test_integer_division_does_not_trap():
    lowest = torch.tensor([-(2**63), 7])
    program = check(lambda a, b: torch.div(a, b, rounding_mode="trunc"), (lowest, torch.tensor([2, -1])))
    assert program(lowest, torch.tensor([-1, 2]))[0].tolist() == [-(2**63), 3]
    with pytest.raises(RuntimeError, match="divided by zero"):
        program(lowest, torch.tensor([1, 0]))


@pytest.mark.parametrize(
    "model", [torch.add, lambda a, b: a @ b, lambda a, b: torch.stack([a, b]), lambda a, b: a.view_as(b)]
)
def test_sizes_that_do_not_fit_each_other_raise(model):
    program = torchferry.to_tvm(
        lambda a, b: model(a, b), (R(4), R(4)), dynamic_shapes=({0: "m"}, {0: "n"}), verify=False
    )
    with pytest.raises((ValueError, ExportError)):
        program(R(3), R(40))


def test_the_call_takes_numpy_and_refuses_what_does_not_fit():
    program = check(lambda x: (x, x + 1), R(2, 3), R(4, 3))
    x = np.arange(13, dtype=np.float32)[1:].reshape(3, 4).T
    same, more = map(np.asarray, program(x))
    assert np.array_equal(more, x + 1)
    assert np.array_equal(same, x)
    assert not np.shares_memory(same, x)
    for wrong in (R(2, 4), R(3), R(2, 3).double()):
        with pytest.raises(ExportError, match=r"takes torch\.float32"):
            program(wrong)
    with pytest.raises(ExportError, match="dense tensor"):
        program(R(2, 3).to_sparse())


def test_what_cannot_be_compiled_names_the_line():
    with pytest.raises(ExportError, match=r"(?s)test_tvm\.py:\d+.*rand_like.*no random numbers"):
        torchferry.to_tvm(lambda x: x + torch.rand_like(x), R(2))


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("c", "for CPUs"),
        ({"kind": "llvm", "mcpu": "haswel"}, "no CPU 'haswel'"),
        ({"kind": "llvm", "mtriple": "nonsense"}, "for 'nonsense'"),
        ('{"kind":' + "[" * 60_000, "may have 2000"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_a_wrong_target(target, cause):
    with pytest.raises(ExportError, match=cause):
        torchferry.to_tvm(torch.relu, R(2), target=target)


def test_a_failed_write_leaves_the_old_library(tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    program, path = check(nn.Linear(500, 500), R(2, 500)), tmp_path / "m.so"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (900_000, limits[1]))
    try:
        with pytest.raises(ExportError, match=r"Cannot write.*too large"):
            program.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    with pytest.raises(ExportError, match=r"No C\+\+ compiler"):
        program.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_custom_translations():
    table = {torch.ops.aten.sigmoid: lambda g, x: g.Tanh(x * 0.5) * 0.5 + 0.5}
    check(torch.sigmoid, R(3), custom_translation_table=table)
    table = {torch.ops.aten.sigmoid: lambda g, x: g.op("my.domain::Sigmoid", x)}
    with pytest.raises(ExportError, match="no form for TVM"):
        torchferry.to_tvm(torch.sigmoid, R(3), custom_translation_table=table)


def test_the_module_goes_through_tvms_own_pipeline():
    model, x = nn.Sequential(nn.Conv1d(3, 20, 3, padding=1), nn.Softmax(1)), R(3, 3, 9)
    main = tvm.relax.VirtualMachine(tvm.compile(check(model, R(2, 3, 5), x).module, "llvm"), tvm.cpu())["main"]
    assert_same([torch.from_dlpack(y) for y in main(tvm.runtime.tensor(x.numpy()))], eager(model, (x,)))
    with pytest.raises(Exception, match="shape"):
        main(tvm.runtime.tensor(np.zeros((1, 4, 9), np.float32)))


def test_another_cpu_is_compiled_for_but_not_run(tmp_path):
    foreign = "x86_64-linux-gnu" if "aarch64" in tvm.target.codegen.llvm_get_system_triple() else "aarch64-linux-gnu"
    target = {"kind": "llvm", "mtriple": foreign, "mcpu": "generic"}
    program = torchferry.to_tvm(nn.Linear(4, 40), R(2, 4), tmp_path / "m.tar", target=target)
    assert (tmp_path / "m.tar").stat().st_size
    assert "cannot run" in program.verification.notes[-1]
    with pytest.raises(ExportError, match="cannot run"):
        program(R(2, 4))


def test_the_library_runs_without_torch(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Softplus()), R(5, 4)
    torchferry.to_tvm(model, R(2, 4), tmp_path / "m.so", dynamic_shapes=({0: "batch"},))
    np.save(tmp_path / "x.npy", x.numpy())
    script = """
import sys
sys.modules["torch"] = sys.modules["torchferry"] = None
import numpy, tvm
main = tvm.relax.VirtualMachine(tvm.runtime.load_module("./m.so"), tvm.cpu())["main"]
numpy.save("y.npy", main(tvm.runtime.tensor(numpy.load("x.npy")))[0].numpy())
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same([torch.from_numpy(np.load(tmp_path / "y.npy"))], eager(model, (x,)))
