"""How export time grows: the cost of ten times the operators, weights, inputs, branches or layers.

    python benchmarks/scaling.py [KIND ...]

Times are the process's CPU time without verification, and each is the best of two runs.
"""

import argparse
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn

import torchferry


def operators(count):
    def chain(x):
        for step in range(count // 5):
            x = (x.sin() * (1 + 1 / (step + 1)) + x).t().tanh()
        return x

    return chain, (torch.randn(3, 4),)


def weights(count):
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.terms = nn.ParameterList(torch.randn(4) for _ in range(count))

        def forward(self, x):
            for term in self.terms:
                x = x.tanh() + term
            return x

    return Sum(), (torch.randn(3, 4),)


def weight_bytes(megabytes):
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(megabytes // 16))), (torch.randn(2, 3, 2048),)


def inputs(count):
    return lambda *xs: [x.sin() for x in xs], tuple(torch.randn(3, 4) for _ in range(count))


class Branch(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x.sin()
        return x - 1


def branches(count):
    return nn.Sequential(*(Branch() for _ in range(count))), (torch.randn(3, 4),)


def layers(count):
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation=F.gelu, batch_first=True)
    return nn.TransformerEncoder(layer, count, enable_nested_tensor=False), (torch.randn(2, 5, 32),)


KINDS = {operators: 5000, weights: 1000, weight_bytes: 96, inputs: 300, branches: 50, layers: 40}


def seconds(model, args):
    dynamic = [{0: "batch"}] * len(args)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        torchferry.export(model, args, f"{folder}/model.onnx", dynamic_shapes=dynamic, verify=False)
        return time.process_time() - start


def main():
    names = {kind.__name__: kind for kind in KINDS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", default=list(names), help=", ".join(names))
    torch.set_num_threads(1)
    for name in parser.parse_args().kinds:
        count = KINDS[kind := names[name]]
        small, large = (min(seconds(*case) for _ in range(2)) for case in map(kind, (count, 10 * count)))
        print(f"{name:14}{count:6}: {small:6.2f} s {10 * count:8}: {large:6.2f} s {large / small:6.1f}x", flush=True)


if __name__ == "__main__":
    main()
