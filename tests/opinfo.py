"""Try torchferry on PyTorch's own operator samples (OpInfo). The full sweep:

    python tests/opinfo.py --opsets 9 11 13 20 --dtypes float32 float16 int64 --dynamic --samples 20

Each line is an operator that is refused or wrong. Exits 1 if any is wrong.
"""

import argparse
import collections
import multiprocessing
import random
import re
import sys
import warnings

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


def cases(op, dtype, count, seed):
    """Yield (function, example, other values for it) for a seeded choice of samples that eager PyTorch runs."""

    def draw(seed):
        torch.manual_seed(seed)
        samples = [(s.input, s.args, s.kwargs) for s in op.sample_inputs("cpu", dtype, set_seed=False)]
        samples = [sample for sample in samples if not sample[2].get("dropout_p")]
        return [pytree.tree_flatten(sample, is_leaf=lambda x: isinstance(x, torch.Size)) for sample in samples]

    def outline(leaves):
        return [(x.shape, x.dtype) if torch.is_tensor(x) else repr(x) for x in leaves]

    pairs = list(zip(draw(seed), draw(seed + 1), strict=False))
    for (leaves, spec), (others, _) in random.Random(seed).sample(pairs, min(count, len(pairs))):

        def function(*tensors, leaves=leaves, spec=spec):
            supply = iter(tensors)
            first, args, kwargs = spec.unflatten([next(supply) if torch.is_tensor(x) else x for x in leaves])
            return op(first, *args, **kwargs)

        draws = [leaves, others] if outline(leaves) == outline(others) else [leaves]
        try:
            inputs = [tuple(x.detach().clone().contiguous() for x in xs if torch.is_tensor(x)) for xs in draws]
            if all(eager(function, args) for args in inputs):
                yield function, inputs
        except (RuntimeError, TypeError):  # A sparse sample, or a view of a larger storage.
            continue


def judge(function, inputs, opset, dynamic):
    """Return ("ok" | "refused" | "WRONG", why). With `dynamic`, axes of equal size share a symbol, and vary."""
    options = {"opset_version": opset}
    if dynamic:
        shapes = [{axis: f"n{size}" for axis, size in enumerate(x.shape) if size > 1} for x in inputs[0]]
        options |= {"dynamic_shapes": shapes, "verify": True}
    try:
        proto = exported(function, inputs[0], **options)
        for args in inputs:
            assert_same(run(proto, args), eager(function, args))
    except torchferry.ExportError as error:
        cause = error.blockers[0].cause
        return "WRONG" if "Verification failed" in cause or "fault in torchferry" in str(error) else "refused", cause
    except Exception as error:
        return "WRONG", f"{type(error).__name__}: {error}"
    return "ok", ""


def verdict(name, dtype, opset, *, dynamic=False, count=6, seed=0):
    """The worst verdict among an operator's samples, or None if it has none in this dtype."""
    op, worst = OPERATORS[name], None
    for function, inputs in cases(op, dtype, count, seed) if dtype in op.supported_dtypes("cpu") else ():
        kind, why = judge(function, inputs, opset, dynamic)
        leaves = function.__kwdefaults__["leaves"]
        sample = [f"{str(x.dtype)[6:]}{list(x.shape)}" if torch.is_tensor(x) else x for x in leaves]
        if kind == "WRONG":
            return kind, f"{sample} {why}"
        if not worst or (kind, worst[0]) == ("refused", "ok"):
            worst = kind, f"{sample} {why}"
    return worst


def in_child(function, *args, **kwargs):
    """A crash or a hang of the runtime costs only this call."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(function(*args, **kwargs)))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(300) else ("WRONG", "timed out")
    except EOFError:
        return "WRONG", "crashed"
    finally:
        child.kill()
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression on operator names")
    parser.add_argument("--opsets", type=int, nargs="+", default=[20])
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--dynamic", action="store_true", help="also try each sample with dynamic axes")
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    judge(torch.relu, [(torch.ones(2),)], 20, False)  # Import everything before forking.
    wrong = 0
    for dtype in options.dtypes:
        for opset in options.opsets:
            for dynamic in (False, True)[: 1 + options.dynamic]:
                label, tally = f"{dtype} opset {opset}{' dynamic' * dynamic}", collections.Counter()
                for name in filter(re.compile(options.only).search, OPERATORS):
                    how = {"dynamic": dynamic, "count": options.samples, "seed": options.seed}
                    if found := in_child(verdict, name, getattr(torch, dtype), opset, **how):
                        tally[found[0]] += 1
                        if found[0] != "ok":
                            print(name, label, found[0], " ".join(found[1].split())[:400], sep="\t", flush=True)
                print(f"{label}: {dict(tally)}", flush=True)
                wrong += tally["WRONG"]
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
