"""A few of PyTorch's own samples of every operator. `tests/opinfo.py` is the full sweep."""

import random
import re

import pytest
import torch
from harness import newest_torch
from opinfo import OPERATORS, TABLE, judge, quick_cases

from torchferry.ops.registry import COMPLEX_TRANSLATIONS, TRANSLATIONS

pytestmark = pytest.mark.filterwarnings("ignore")

OPSETS = (9, 10, 11, 13, 17, 20, 23, 28)
DTYPES = (torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool, torch.cfloat)
# The operators of these namespaces exist only once a module is imported.
REGISTERED_BY = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torch_nn": "torch.nn.modules.linear_cross_entropy",
    "torchao": "torchao.quantization.quant_primitives",
    "transformers": "transformers.integrations.moe",
    "torchvision": "torchvision",
}
NAMES = [name if "::" in name else f"aten::{name}" for name in (*TRANSLATIONS, *COMPLEX_TRANSLATIONS)]
LOWEST_OPSETS = {name: int(opset) for name, opset in re.findall(r"^\| `(.+)` \| (\d+) \|$", TABLE.read_text(), re.M)}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    """Nothing is wrong, and what the docs list is exported at the opset that they give."""
    choose = random.Random(name).choice
    floats = quick_cases(name, torch.float32, 2)
    for case in floats[:1]:
        verdict = judge(case, LOWEST_OPSETS.get(name, 20))
        assert verdict.kind == "ok" or (verdict.kind == "refused" and name not in LOWEST_OPSETS), str(verdict)
    trials = [(case, choose(OPSETS), True) for case in floats[-1:]]
    if dtypes := [dtype for dtype in DTYPES if dtype in OPERATORS[name].supported_dtypes("cpu")]:
        trials += [(case, choose(OPSETS), False) for case in quick_cases(name, choose(dtypes), 1)]
    for case, opset, dynamic in trials:
        verdict = judge(case, opset, dynamic=dynamic)
        assert verdict.kind != "WRONG", f"opset {opset}, dynamic={dynamic}: {verdict}"


@pytest.mark.parametrize("name", ["add", "amax", "cumsum", "gather", "nn.functional.huber_loss", "quantile", "where"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_awkward_values_and_sizes(name, dtype):
    for case in quick_cases(name, dtype, 2):
        verdict = judge(case, 20, dynamic=True, stress=True)
        assert verdict.kind != "WRONG", str(verdict)


@newest_torch
def test_the_table_lists_operators_that_exist():
    assert len(LOWEST_OPSETS) > len(OPERATORS) / 2
    assert LOWEST_OPSETS.keys() <= OPERATORS.keys()


@newest_torch
@pytest.mark.parametrize("namespace", sorted({name.partition("::")[0] for name in NAMES}))
def test_translated_names_exist(namespace):
    """A misspelt name would fall back to a decomposition unnoticed."""
    pytest.importorskip(REGISTERED_BY.get(namespace, "torch"))

    def exists(name):
        packet, _, overload = name.partition("::")[2].partition(".")
        found = getattr(getattr(torch.ops, namespace), packet, None)
        return hasattr(found, "overloads") and (not overload or overload in found.overloads())

    assert [name for name in NAMES if name.startswith(f"{namespace}::") and not exists(name)] == []
