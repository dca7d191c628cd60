"""Regenerate docs/operators.md, by exporting PyTorch's samples of each operator and running the files.

It takes some minutes. An operator with a wrong result is printed and left off the page, and the exit status is 1.
"""

import itertools
import sys
from pathlib import Path

import onnxruntime
import torch

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from opinfo import OPERATORS, TABLE, Verdict, cases, in_child, judge, quick_cases, worst  # noqa: E402

SAMPLES = 12
LOWEST, USUAL = 9, 20
INTRODUCTION = """# Operators

`python scripts/update_operator_table.py` writes this page. It exports up to {samples} of PyTorch's own test samples
(OpInfo) of each operator, with fixed sizes, and compares the file's results in ONNX Runtime with eager PyTorch's.
The samples are float32, or int64 or complex64 for an operator that takes no float32. Names are OpInfo's: a
suffix such as `.unbiased` is a way to call the operator. Operators with random or uninitialised results are left out.

With torch {torch} and ONNX Runtime {runtime}, of {total} operators:

| Opset | {opsets} |
|---|{rules}
| Operators with every sample exported | {counts} |

The lowest opset is the first at which all of an operator's exported samples work. Other arguments, other dtypes or
dynamic sizes can need a higher one, and the error then names it.
"""


def samples_of(name, dtype):
    """The first is the one that the quick test holds to this table."""
    return [*quick_cases(name, dtype, 1), *itertools.islice(cases(name, dtype), SAMPLES - 1)]


def survey(name):
    """The lowest opset for the samples that export (None if none does), and the worst verdict."""
    drawn = (samples_of(name, dtype) for dtype in (torch.float32, torch.int64, torch.complex64))
    chosen = next(filter(None, drawn), [])
    opset, verdicts = LOWEST, []
    for case in chosen:
        verdict = judge(case, opset)
        while verdict.enough and verdict.enough > opset:
            opset = verdict.enough
            verdict = judge(case, opset)
        verdicts.append(verdict)
    return opset if any(verdict.kind == "ok" for verdict in verdicts) else None, worst(verdicts)


def section(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines) if rows else ""


def main():
    whole, partly, refused, wrong = [], [], [], []
    for name in sorted(OPERATORS, key=str.lower):
        found = in_child(survey, name)
        opset, verdict = (None, found) if isinstance(found, Verdict) else found
        if verdict is None:
            continue
        label, why = f"`{name}`", verdict.why.replace("|", r"\|")
        if verdict.kind == "WRONG":
            wrong.append(name)
            print(name, verdict, flush=True)
        elif verdict.kind == "ok":
            whole.append((label, opset))
        elif opset:
            partly.append((label, opset, why))
        else:
            refused.append((label, why))
    marks = (LOWEST, 11, 13, USUAL)
    introduction = INTRODUCTION.format(
        samples=SAMPLES,
        torch=torch.__version__.partition("+")[0],
        runtime=onnxruntime.__version__,
        total=len(whole) + len(partly) + len(refused) + len(wrong),
        opsets=" | ".join(map(str, marks)),
        rules="---|" * len(marks),
        counts=" | ".join(str(sum(opset <= mark for _, opset in whole)) for mark in marks),
    )
    TABLE.parent.mkdir(exist_ok=True)
    TABLE.write_text(
        introduction
        + section("Refused", ("Operator", "Why"), refused)
        + section("Exported for some arguments", ("Operator", "Lowest opset", "Why others are refused"), partly)
        + section("Exported", ("Operator", "Lowest opset"), whole)
    )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
