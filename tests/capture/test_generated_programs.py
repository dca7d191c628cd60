"""Small random programs with views, in-place writes, branches and loops, against eager PyTorch.

For a long run: pytest tests/capture/test_generated_programs.py --hypothesis-profile=long
"""

import linecache
import re
import textwrap

import torch
from harness import check
from hypothesis import given, note, settings
from hypothesis import strategies as st

from torchferry import ExportError

# a, b and c have the shape (n, 4); v is a view of a; d is a vector of any length; k is an int. Values stay
# small whole numbers, so that no comparison depends on rounding.
tensors = st.sampled_from("abc")
numbers = st.sampled_from(
    ["k", "len(a)", "2", "x.shape[0] % 3", "int(b[0, 0])", "min(k, 3)", "len(d) % 4", "len(kept) % 3", "box['k']"]
)


def filled(template, *parts):
    return st.tuples(*parts).map(lambda values: template.format(*values))


values = st.one_of(
    filled("{} + {}", tensors, tensors),
    filled("{}.flip(0) - {}", tensors, numbers),
    filled("({} * {}).clamp(-9, 9)", tensors, tensors),
    filled("{}.roll(1, 1) + v.sum() % 3", tensors),
    filled("{}.abs().t().contiguous().t()", tensors),
)
views = st.sampled_from(
    ["[0]", "[-1, 1:]", "[:, 1]", "[1:]", "[::2]", ".t()[2:]", "[len(a) // 2]", "[:, None].squeeze(1)"]
)
tests = st.recursive(
    st.one_of(
        filled("{} > {}", numbers, st.integers(0, 4)),
        filled("len({}) % 2 == 0", tensors),
        filled("{}.sum() > 0", tensors),
        filled("{}[0, 1].item() < 1", tensors),
        filled("0 < {} <= {}", numbers, numbers),
        filled("{} in (1, 3)", numbers),
        filled("leans({})", tensors),
    ),
    lambda inner: filled("({} and {})", inner, inner) | filled("({} or not {})", inner, inner),
    max_leaves=2,
)
simple = st.one_of(
    filled("{} = {}", st.sampled_from("bc"), values),
    filled("{}{}.add_({})", tensors, views, numbers),
    filled("{}{}.neg_()", tensors, views),
    filled("{}[:, :2] = {}[:, 2:] - 1", tensors, tensors),
    filled("{} -= ({}).sign()", tensors, values),
    filled("k = (k + {}) % 5", numbers),
    filled("c = {} if {} else {}", values, tests, values),
    filled("kept.append({}.sum(0, dtype=x.dtype))", tensors),
    filled("if {}:\n    return a + 1, b, v * 1, k, kept, d, box", tests),
    filled("{} = {}", st.sampled_from("bc"), tensors),
    filled("b = {} if {} else {}", tensors, tests, tensors),
    filled("d = torch.cat([d, {}[:, 0]])[-9:]", tensors),
    filled("d = d[d > {}]", numbers),
    filled("box['k'] = {} % 3", numbers),
    filled("box['seen'].append({}[-1] * 1)", tensors),
    filled("bump({})", numbers),
    filled("c = torch.stack([row - {} for row in {}])", numbers, tensors),
    st.sampled_from(["v.mul_(-1)", "b, c = c, b", "kept = kept + [kept[-1] + 1]", "d = d[1:] * -1"]),
)


def block(statements):
    return st.lists(statements, min_size=1, max_size=3).map(lambda lines: textwrap.indent("\n".join(lines), "    "))


def compound(inner):
    body = block(inner | filled("if {}:\n    {}", tests, st.sampled_from(["break", "continue"])))
    return st.one_of(
        filled("if {}:\n{}", tests, block(inner)),
        filled("if {}:\n{}\nelse:\n{}", tests, block(inner), block(inner)),
        filled("if {}:\n{}\nelif {}:\n{}", tests, block(inner), tests, block(inner)),
        filled("for _ in range({} % 3):\n{}\nelse:\n{}", numbers, body, block(simple)),
        filled("for i in range(len(x)):\n    b[i] += a[i].sign()\n{}", body),
        filled("for row in x:\n    c = c + row.sign()\n{}", body),
        filled("for _ in range(2):\n{}", body),
        filled("while fuel > 0 and {}:\n    fuel -= 1\n{}", tests, body),
    )


PROGRAM = """def leans(y):
    if y[0, 0] > 0:
        y = -y
    return y.sum() > 0

def steps(x):
    def bump(by):
        nonlocal k
        k = (k + by) % 4

    a, b, c, k, fuel = x + 1, x.flip(1), x * 0, 1, len(x)
    v, d, kept, box = a[:, 1:3], x[0] * 1, [x[0] * 1], dict(k=0, seen=[x[0] * 2])
{}
    return a, b + c, v * 1, k, kept, d, box

def program(x):
    a, b, v, k, kept, d, box = steps(x)
    return a, b, v, k, torch.stack(kept), d, box["k"], torch.cat(box["seen"])
"""


@settings(max_examples=60 if settings().derandomize else settings().max_examples)
@given(
    block(st.recursive(simple, compound, max_leaves=4)),
    st.sampled_from([11, 13, 20, 23]),
    st.permutations([1, 2, 3, 6, 5]),
    st.sampled_from([torch.float32, torch.float64, torch.int64, torch.int32]),
)
def test_generated_program(body, opset, sizes, dtype):
    source = PROGRAM.format(body)
    note(source)
    file, scope = f"<program {hash(source)}>", {"torch": torch}
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), scope)
    generator = torch.Generator().manual_seed(len(source))
    inputs = [torch.randint(-3, 4, (n, 4), generator=generator).to(dtype) for n in sizes]
    try:
        check(scope["program"], *inputs, opset=opset)
    except ExportError as error:
        # What these programs may earn: a write to a tensor that may be another, and the widening that this causes.
        assert all(re.search("are one tensor|too many paths", blocker.cause) for blocker in error.blockers), error
