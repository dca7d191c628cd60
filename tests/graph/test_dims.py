"""Whatever the algebra simplifies or proves must hold for every value of the symbols."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from torchferry.graph import dims
from torchferry.graph.dims import Symbol

# Each function on Dims, and on ints.
FUNCTIONS = {
    "+": (operator.add,) * 2,
    "-": (operator.sub,) * 2,
    "*": (operator.mul,) * 2,
    "//": (operator.floordiv,) * 2,
    "%": (operator.mod,) * 2,
    "ceil": (dims.ceildiv, lambda a, b: -(-a // b)),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
    ">=": (dims.ge, operator.ge),
    "==": (dims.eq, operator.eq),
}
trees = st.recursive(
    st.sampled_from("abc") | st.integers(-4, 8),
    lambda inner: st.tuples(st.sampled_from(list(FUNCTIONS)), inner, inner),
    max_leaves=7,
)


def evaluated(tree, names, side):
    if not isinstance(tree, tuple):
        return names.get(tree, tree)
    return FUNCTIONS[tree[0]][side](*(evaluated(part, names, side) for part in tree[1:]))


@settings(max_examples=max(1500, settings().max_examples))
@given(trees, st.lists(st.tuples(st.integers(0, 12), st.integers(1, 12), st.integers(-5, 5)), min_size=4, max_size=4))
def test_the_algebra_agrees_with_python(tree, points):
    symbols = {"a": Symbol("a"), "b": Symbol("b", 1), "c": Symbol("c", -5, 5)}
    for point in points:
        try:
            want = evaluated(tree, dict(zip("abc", point, strict=True)), 1)
        except ZeroDivisionError:
            continue
        size = evaluated(tree, {name: symbol.expr for name, symbol in symbols.items()}, 0)
        assert dims.substitute(size, dict(zip(symbols.values(), point, strict=True))) == want
        low, high = dims.interval(size)
        assert low <= want <= high
        assert want >= 0 or not dims.nonnegative(size)


def test_what_models_ask_is_proven():
    batch, n = Symbol("batch").expr, Symbol("n").expr
    padded = n + (7 - n % 7) % 7
    assert padded % 7 == 0
    assert dims.ge(padded, n) == 1
    assert (batch * n * 12) // (batch * 4) == 3 * n
    assert ((n - 1) // 2 + 1 - 1) // 2 + 1 == dims.ceildiv(n, 4)
    assert dims.broadcast(n, dims.minimum(n, 512)) == n
    assert dims.ge(n, 1) not in (0, 1)


def test_deeply_nested_sizes_are_bounded_quickly():
    size = Symbol("n").expr
    for _ in range(40):
        size = (size + dims.minimum(size, 3)) // 2 + 1
    assert dims.interval(size)[0] >= 1


def test_repeated_crops_do_not_nest():
    size = n = Symbol("n").expr
    for _ in range(500):
        size = dims.maximum(size - 2, 0)
    assert size == dims.maximum(n - 1000, 0)
    assert dims.minimum(dims.minimum(n, 9) + 1, 4) == dims.minimum(n + 1, 4)


def test_many_axes_broadcast_together():
    symbols = [Symbol(f"n{i}") for i in range(40)]
    (size,) = dims.broadcast_shapes(*((symbol.expr,) for symbol in symbols))
    assert dims.broadcast(size, symbols[7].expr) == size
    assert dims.substitute(size, dict.fromkeys(symbols[1:], 1)) == symbols[0].expr
