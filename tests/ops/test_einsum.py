import pytest
import torch
from harness import check, operators
from hypothesis import given, settings
from hypothesis import strategies as st


def operands(equation, sizes, dtype=torch.float32):
    shapes = [[sizes[letter] for letter in text] for text in equation.partition("->")[0].split(",")]
    return tuple(torch.randint(-3, 4, shape).to(dtype) for shape in shapes)


@st.composite
def equations(draw):
    terms = draw(st.lists(st.text("abcdE", max_size=4), min_size=1, max_size=4))
    letters = draw(st.permutations(sorted(set("".join(terms)))))
    output = draw(st.none() | st.integers(0, len(letters)))
    return ",".join(terms) + ("" if output is None else "->" + "".join(letters[:output]))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(equations(), st.lists(st.integers(0, 3), min_size=5, max_size=5), st.sampled_from([14, 20]))
def test_any_equation_at_other_sizes(equation, sizes, opset):
    example, other = dict(zip("abcdE", [2, 3, 1, 4, 2], strict=True)), dict(zip("abcdE", sizes, strict=True))
    check(lambda *xs: torch.einsum(equation, *xs), operands(equation, example), operands(equation, other), opset=opset)


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize(
    ("equation", "example", "other"),
    [
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)], [(3, 1, 2, 4), (1, 4, 2)]),
        ("i...i, ...", [(3, 2, 3), (4, 2)], [(2, 5, 2), (4, 5)]),
        ("a...,...b->ab", [(2, 3, 4), (4, 5)], [(2, 1, 2), (2, 5)]),
        ("ij,jk", [(2, 3), (3, 4)], [(2, 1), (5, 4)]),
        ("ij,jk", [(2, 1), (3, 4)], [(2, 1), (5, 4)]),
        ("bij,bjk->kib", [(2, 2, 3), (2, 3, 4)], [(1, 2, 3), (3, 3, 4)]),
    ],
)
def test_ellipsis_and_broadcasting(equation, example, other, opset):
    inputs = [tuple(map(torch.randn, shapes)) for shapes in (example, other)]
    check(lambda *xs: torch.einsum(equation, *xs), *inputs, opset=opset)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int8])
def test_dtypes(dtype):
    equation = "bij,bjk,k->bi"
    check(lambda *xs: torch.einsum(equation, *xs), operands(equation, dict.fromkeys("bijk", 2), dtype))


def test_a_given_path():
    equation = "ab,bc,cd,de->ea"
    inputs = operands(equation, dict(zip("abcde", range(2, 7), strict=True)))
    check(lambda *xs: torch.ops.aten.einsum(equation, xs, path=[2, 1, 0, 2, 0, 1]), inputs)


@pytest.mark.parametrize(
    ("equation", "expected"),
    [
        ("bhid,bhjd->bhij", ["Transpose", "MatMul"]),
        ("bhij,bhjd->bhid", ["MatMul"]),
        ("bhjd,bhij->bhid", ["MatMul"]),
        ("bid,dj->bij", ["MatMul"]),
    ],
)
def test_common_equations_are_plain_products(equation, expected):
    inputs = [operands(equation, {"b": n, "h": 2, "i": n + 1, "j": n + 2, "d": 4}) for n in (2, 3)]
    assert operators(check(lambda *xs: torch.einsum(equation, *xs), *inputs)) == expected


@pytest.mark.parametrize("opset", [9, 20])
def test_relatives(opset):
    layer = torch.nn.Bilinear(3, 4, 5).requires_grad_(False)

    def model(x, y):
        trilinear = torch._trilinear(x[0], layer.weight, y[0], [1, 3], [0], [1, 2], [2, 3])
        return layer(x, y), trilinear, torch.tensordot(x, y, ([1, 0], [-2, 0])), x.inner(x), x.inner(y.sum())

    check(model, *((torch.randn(b, n, 3), torch.randn(b, n, 4)) for b, n in [(2, 5), (3, 1)]), opset=opset)
