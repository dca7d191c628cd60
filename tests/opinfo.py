"""Try torchferry on PyTorch's own operator samples (OpInfo). The full sweep:

    python tests/opinfo.py --opsets 9 11 13 20 --dtypes float32 float16 int64 --dynamic --samples 20

Each line is an operator that is refused or wrong. Exits 1 if any is wrong. `--stress` adds the values and sizes that
the samples leave out. Its lines need reading: they include the differences that docs/limits.md lists.
"""

import argparse
import collections
import functools
import itertools
import math
import multiprocessing
import random
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from harness import assert_same, eager, exported, run
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import torchferry

# These return random or uninitialised values, or need a GPU or a sparse layout.
_NO_ONE_ANSWER = re.compile(
    r"empty|rand|dropout|bernoulli|multinomial|^(normal|uniform|cauchy|exponential|geometric|log_normal)|rrelu"
    r"|fractional_max|lowrank|resize_|multi_head_attention_forward|jiterator|sparse"
)
OPERATORS = {op.full_name: op for op in op_db if not _NO_ONE_ANSWER.search(op.full_name)}
# PyTorch does not say which of several equal elements these choose, unless it is told to be stable.
_FREE_AT_TIES = frozenset(["topk", "kthvalue", "sort", "argsort"])
# Their values must fit their sizes, and PyTorch reads out of bounds if they do not.
_NOT_RESIZABLE = frozenset(["_segment_reduce", "linalg.ldl_solve"])
# On awkward inputs, PyTorch itself crashes in these, or takes memory in proportion to a value.
_NOT_STRESSED = re.compile(
    r"embedding_bag|flash_attention|bincount|one_hot|repeat_interleave|linalg.ldl_solve|_segment"
)
_HALVES = (torch.float16, torch.bfloat16)
_AWKWARD_FLOATS = {
    "ties": [0, 0, 1, -1, 0.5, -1.5, 2],
    "large": [120, -120, 3e4, -3e4, 1e-4],
    "NaN": [math.nan],
    "infinity": [math.inf, -math.inf, 0],
}
_SECONDS_PER_OPERATOR = 120
TABLE = Path(__file__).parents[1] / "docs/operators.md"


class Verdict(NamedTuple):
    kind: str  # "ok", "refused" or "WRONG".
    why: str = ""
    sample: str = ""
    enough: int | None = None  # The opset that a refusal asks for.

    def __str__(self):
        return " ".join(f"{self.kind} {self.sample} {self.why}".split())[:400]


class Case:
    """One sample, as a function of its tensors. `inputs` holds the example, and other values if there are any."""

    def __init__(self, op, draws, spec):
        self.op, self.leaves, self.spec = op, draws[0], spec
        self.inputs = [tuple(x.detach().clone().contiguous() for x in xs if torch.is_tensor(x)) for xs in draws]

    def function(self, *tensors):
        supply = iter(tensors)
        first, args, kwargs = self.spec.unflatten([next(supply) if torch.is_tensor(x) else x for x in self.leaves])
        return self.op(first, *args, **kwargs)

    def has_one_answer(self, args):
        kwargs = self.spec.unflatten(self.leaves)[2]
        free = self.op.name in _FREE_AT_TIES and not kwargs.get("stable")
        return not kwargs.get("dropout_p") and not (free and _has_ties(args[0])) and bool(eager(self.function, args))

    def __str__(self):
        return str([f"{str(x.dtype)[6:]}{list(x.shape)}" if torch.is_tensor(x) else x for x in self.leaves])


def _has_ties(x):
    return x.double().nan_to_num().unique().numel() < x.numel()


def cases(name, dtype, seed=0, among=None):
    """The samples that eager PyTorch runs, in a seeded order. `among` limits them to the first so many."""
    op = OPERATORS[name]

    def draw(seed):
        torch.manual_seed(seed)
        random.seed(seed)
        return list(itertools.islice(op.sample_inputs("cpu", dtype, set_seed=False), among))

    def flatten(sample):
        parts = sample.input, sample.args, sample.kwargs
        return pytree.tree_flatten(parts, is_leaf=lambda x: isinstance(x, torch.Size))

    def outline(leaves):
        return [(x.shape, x.dtype) if torch.is_tensor(x) else repr(x) for x in leaves]

    pairs = list(zip(draw(seed), draw(seed + 1), strict=False)) if dtype in op.supported_dtypes("cpu") else []
    random.Random(seed).shuffle(pairs)
    for pair in pairs:
        (leaves, spec), (others, _) = map(flatten, pair)
        try:
            case = Case(op, [leaves, others] if outline(leaves) == outline(others) else [leaves], spec)
            runs = all(map(case.has_one_answer, case.inputs))
        except (RuntimeError, TypeError):  # A sparse sample, or a view of a larger storage.
            runs = False
        if runs:
            yield case


def quick_cases(name, dtype, count):
    """Making all of an operator's samples is slow, so these come from its first few."""
    return list(itertools.islice(cases(name, dtype, among=16), count))


def _compare(proto, function, args):
    """PyTorch rounds 16-bit floats after each step, so a result that is right for float32 is right too."""
    got, want = run(proto, args), eager(function, args)
    try:
        assert_same(got, want)
    except AssertionError:
        if not any(x.dtype in _HALVES for x in args):
            raise
        exact = eager(function, tuple(x.float() if x.dtype in _HALVES else x for x in args))
        assert_same(got, [x.to(y.dtype) for x, y in zip(exact, want, strict=True)])


def _awkward_values(args):
    """Labelled inputs, in which one tensor or all have values that samples leave out."""

    def mixed(x, kind):
        if x.is_complex():
            return torch.view_as_complex(mixed(torch.view_as_real(x), kind))
        if x.is_floating_point():
            values = _AWKWARD_FLOATS[kind]
        elif x.dtype is torch.bool:
            return torch.full_like(x, kind == "large")
        else:
            values = [torch.iinfo(x.dtype).min + 1, torch.iinfo(x.dtype).max] if kind == "large" else [0, 1, -1]
        drawn = torch.tensor(values)[torch.randint(len(values), x.shape)].to(x.dtype)
        return torch.where(torch.rand(x.shape) < max(0.3, 1 / max(x.numel(), 1)), drawn, x)

    alike = [i for i, x in enumerate(args) if x.dtype is args[0].dtype]
    for kind, places in itertools.product(
        _AWKWARD_FLOATS, dict.fromkeys([tuple(alike[:1]), tuple(alike[-1:]), (*alike,)])
    ):
        if places and (kind in ("ties", "large") or args[0].is_floating_point()):
            yield kind, tuple(mixed(x, kind) if i in places else x for i, x in enumerate(args))


def _awkward_sizes(args, names):
    """Labelled inputs, in which all axes of one size, or those of one name, are 0, 1 or longer."""

    def resized(chosen, size):
        for x, axes in zip(args, names, strict=True):
            for axis in (axis for axis, name in axes.items() if name in chosen):
                x = x.index_select(axis, torch.arange(size) % x.shape[axis])
            yield x * (1 - torch.rand(x.shape) / 4).to(x.dtype) if size > 1 and x.is_floating_point() else x

    sizes = {name: x.shape[axis] for x, axes in zip(args, names, strict=True) for axis, name in axes.items()}
    for old in set(sizes.values()):
        for new in {0, 1, old + 2} - {old}:
            yield f"{old}->{new}", tuple(resized([name for name in sizes if sizes[name] == old], new))
    for name in sizes:
        yield f"{name}->1", tuple(resized([name], 1))


def _stress(proto, case, names):
    """What differs, among the awkward inputs that PyTorch accepts."""
    faults = {}
    for label, args in [*_awkward_values(case.inputs[0]), *_awkward_sizes(case.inputs[0], names)]:
        try:
            valid = case.has_one_answer(args)
        except Exception:
            continue
        try:
            if valid:
                _compare(proto, case.function, args)
        except Exception as error:
            faults[label] = str(error)
    assert not faults, f"{list(faults)}: {[*faults.values()][-1]}"


def _scattered_in_memory(x):
    return torch.stack([x, x], -1)[..., 0]


def judge(case, opset, *, dynamic=False, stress=False):
    """With `dynamic`, axes of equal size share a symbol, and verification varies them.

    With `stress`, the example is not contiguous, and each dynamic axis has a symbol of its own.
    """
    example, dynamic = case.inputs[0], dynamic and case.op.name not in _NOT_RESIZABLE
    names = [
        {axis: f"x{i}_{axis}" if stress else f"n{size}" for axis, size in enumerate(x.shape) if size > 1 - stress}
        if dynamic
        else {}
        for i, x in enumerate(example)
    ]
    if stress and "as_strided" not in case.op.name:
        example = tuple(map(_scattered_in_memory, example))
    try:
        proto = exported(
            case.function, example, opset_version=opset, dynamic_shapes=names, verify=any(names) and not stress
        )
        for args in case.inputs:
            _compare(proto, case.function, args)
        if stress and not _NOT_STRESSED.search(case.op.name):
            _stress(proto, case, names)
    except torchferry.ExportError as error:
        cause = error.blockers[0].cause
        if "Verification failed" in cause or "fault in torchferry" in str(error):
            return Verdict("WRONG", cause, str(case))
        enough = [int(opset) for opset in re.findall(r"opset_version=(\d+)", str(error))]
        return Verdict("refused", cause, str(case), max(enough, default=None))
    except Exception as error:
        return Verdict("WRONG", f"{type(error).__name__}: {error}", str(case))
    return Verdict("ok")


def worst(verdicts):
    return max(verdicts, key=lambda verdict: ["ok", "refused", "WRONG"].index(verdict.kind), default=None)


def in_child(function, *args):
    """The function's result, or a WRONG verdict: a crash or a hang of the runtime costs only this call."""
    _prepare_to_fork()
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function(*args)))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(_SECONDS_PER_OPERATOR) else Verdict("WRONG", "timed out")
    except EOFError:
        return Verdict("WRONG", "crashed")
    finally:
        child.kill()
        child.join()


@functools.cache
def _prepare_to_fork():
    """Import everything once, and not in each child."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    judge(next(cases("nn.functional.hardswish", torch.float32)), 20, dynamic=True)


def _sweep(name, dtype, settings, options):
    chosen = list(itertools.islice(cases(name, getattr(torch, dtype), options.seed), options.samples))
    return [
        worst(judge(case, opset, dynamic=dynamic, stress=options.stress) for case in chosen)
        for opset, dynamic in settings
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression on operator names")
    parser.add_argument("--opsets", type=int, nargs="+", default=[20])
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--dynamic", action="store_true", help="also try each sample with dynamic axes")
    parser.add_argument("--stress", action="store_true", help="also try NaN, extremes, and sizes of 0 and 1")
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    settings = list(itertools.product(options.opsets, (False, True)[: 1 + options.dynamic]))
    tallies = collections.defaultdict(collections.Counter)
    for dtype, name in itertools.product(options.dtypes, filter(re.compile(options.only).search, OPERATORS)):
        found = in_child(_sweep, name, dtype, settings, options)
        verdicts = [found] * len(settings) if isinstance(found, Verdict) else found
        for (opset, dynamic), verdict in zip(settings, verdicts, strict=True):
            if verdict:
                label = f"{dtype} opset {opset}{' dynamic' * dynamic}"
                tallies[label][verdict.kind] += 1
                if verdict.kind != "ok":
                    print(name, label, verdict, sep="\t", flush=True)
    for label, tally in tallies.items():
        print(f"{label}: {dict(tally)}")
    sys.exit(any(tally["WRONG"] for tally in tallies.values()))


if __name__ == "__main__":
    main()
