import pytest
import torch
from harness import check, operators


def whole(*shape, dtype=torch.float32):
    return torch.randint(0, 4, shape).to(dtype)


def products(c, a, b):
    return (
        a @ b,
        a[0] @ b,
        a @ b[0].sum(1).to(a.dtype),
        a.mT @ a,
        torch.addmm(c, a[0], b[0], beta=2, alpha=3),
        torch.baddbmm(c, a, b, beta=0, alpha=2),
        torch.addbmm(c, a, b, beta=3),
        torch.addr(c, a[0].sum(1).to(a.dtype), c, alpha=2),
        torch.kron(a, c),
        torch.vdot(c, c),
        torch.linalg.multi_dot([a[0], b[0], b[1].T, b[0], c]),
    )


@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.int64, torch.uint8])
def test_products_with_empty_axes(dtype, opset):
    sizes = [(2, 3, 4), (1, 1, 1), (0, 2, 3), (2, 0, 3), (2, 3, 0)]
    inputs = [(whole(n, dtype=dtype), whole(2, m, k, dtype=dtype), whole(2, k, n, dtype=dtype)) for m, k, n in sizes]
    check(products, *inputs, opset=opset)


def test_products_at_opset_9():
    check(products, *((whole(n), whole(2, m, k), whole(2, k, n)) for m, k, n in [(2, 3, 4), (3, 1, 2)]), opset=9)


def test_transposed_matrix_times_vector():
    check(lambda a, v: (a.mT @ v, a[0].T @ v, v @ a), (torch.randn(2, 3, 4), torch.randn(3)))


def test_a_zero_beta_ignores_nan():
    c, a = torch.full((2, 2), torch.nan), torch.randn(2, 2)
    check(lambda c, a: (c.addmm(a, a, beta=0), c.addr(a[0], a[1], beta=0), c[0].addmv(a, a[0], beta=0)), (c, a))


def test_scaled_addmm_is_one_gemm():
    proto = check(lambda c, a: c.addmm(a, a, beta=0.3, alpha=2), (torch.randn(3), torch.randn(3, 3)))
    assert operators(proto) == ["Gemm"]


def test_half_products_are_scaled_before_they_overflow():
    check(lambda a: torch.baddbmm(a, a, a, alpha=1e-3), torch.full((1, 4, 4), 200, dtype=torch.float16))


def test_addr_of_bools():
    check(torch.addr, (torch.eye(2).bool(), torch.tensor([True, False]), torch.tensor([True, True])))


def test_cross_and_vecdot():
    def model(a, b):
        return torch.linalg.cross(a, b), torch.cross(a.T, a.T * b.T, dim=0), torch.linalg.vecdot(a, b, dim=0)

    check(model, *((torch.randn(n, 3), torch.randn(1, 3)) for n in (4, 1)), opset=9)


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("form", ["rows", "columns", "inner"])
def test_grouped_products_follow_the_offsets(form, opset):
    def inputs(*offsets):
        n = offsets[-1]
        shapes = {"rows": [(n, 4), (3, 4, 8)], "columns": [(3, 8, 4), (4, n)], "inner": [(8, n + 4), (n + 4, 4)]}
        return *map(torch.randn, shapes[form]), torch.tensor(offsets, dtype=torch.int32)

    check(torch._grouped_mm, inputs(4, 8, 12), inputs(0, 16, 16), inputs(4, 4, 20), opset=opset)


def test_expert_weights_are_cut_when_the_file_is_written():
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(3, 8, 4))

        def forward(self, x, offsets):
            return torch._grouped_mm(x, self.weight.mT, offsets)

    proto = check(Experts(), *((torch.randn(ends[-1], 4), torch.tensor(ends).int()) for ends in [(1, 3, 4), (0, 5, 5)]))
    assert [tuple(x.dims) for x in proto.graph.initializer if len(x.dims) > 1] == [(4, 8)] * 3


def test_the_grouped_product_of_transformers_needs_no_branch():
    pytest.importorskip("transformers.integrations.moe")
    inputs = ((torch.randn(ends[-1], 4), torch.randn(3, 4, 8), torch.tensor(ends)) for ends in [(1, 3, 4), (0, 5, 5)])
    assert "If" not in operators(check(torch.ops.transformers.grouped_mm_fallback, *inputs))
