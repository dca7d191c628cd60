"""Latency and compile time of `to_tvm`, beside ONNX Runtime, eager PyTorch and TVM's own PyTorch front end.

    python benchmarks/tvm_speed.py [MODEL ...] [--without-front-end]

`to_tvm` and the ONNX file have dynamic axes. The front end gets fixed ones, and TVM's default pipeline.
"""

import argparse
import os
import statistics
import tempfile
import time

import numpy as np
import onnxruntime
import torch
import tvm
from cases import MODELS

import torchferry

ROUNDS = 9


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def with_front_end(model, args):
    from tvm.relax.frontend.torch import from_exported_program

    target = tvm.target.Target({"kind": "llvm", "mcpu": str(tvm.target.codegen.llvm_get_system_cpu())})
    module = from_exported_program(torch.export.export(model, args))
    main = tvm.relax.VirtualMachine(tvm.compile(module, target), tvm.cpu())["main"]
    return lambda: main(*(tvm.runtime.tensor(x.numpy()) for x in args))[0].numpy()


def with_torchferry(model, args, dynamic_shapes):
    program = torchferry.to_tvm(model, args, dynamic_shapes=dynamic_shapes, verify=False)
    program(*args)  # Machine code is made on the first call.
    return lambda: program(*args)[0]


def with_onnx_runtime(path, inputs, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {name: x.numpy() for name, x in inputs.items()})[0]


def latencies(runners):
    """Median milliseconds. The runners take turns, so that noise hits them alike."""
    times = {name: [] for name in runners}
    for _ in range(ROUNDS):
        for name, run in runners.items():
            time.sleep(0.05)  # The last runner's threads spin for a while.
            run()
            times[name].append(timed(run)[1] * 1000)
    return {name: statistics.median(found) for name, found in times.items()}


@torch.no_grad()
def measure(name, cores, front_end):
    torch.manual_seed(0)
    model, inputs, dynamic_shapes, *_ = MODELS[name]()
    args = tuple(inputs.values())
    want = model(*args).numpy()

    def agrees(got):
        return np.allclose(np.asarray(got), want, rtol=1e-3, atol=1e-3 * np.abs(want).max())

    ours, seconds = timed(lambda: with_torchferry(model, args, dynamic_shapes))
    assert agrees(ours())
    print(f"{name}: to_tvm compiles in {seconds:.1f} s")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torchferry.export(model, args, path, input_names=list(inputs), dynamic_shapes=dynamic_shapes, verify=False)
        for threads in sorted({1, cores}):
            torch.set_num_threads(threads)
            tvm.get_global_func("runtime.config_threadpool")(1, threads)
            peer = with_onnx_runtime(path, inputs, threads)
            found = latencies({"to_tvm": ours, "ONNX Runtime": peer, "eager": lambda: model(*args)})
            print(f"  threads={threads}:", ", ".join(f"{key} {ms:.1f} ms" for key, ms in found.items()), flush=True)
    if front_end:
        try:
            theirs, seconds = timed(lambda: with_front_end(model, args))
            got, latency = timed(theirs)  # Once, since it takes seconds. Its code uses one thread.
        except Exception as error:
            print(f"  TVM's front end fails: {type(error).__name__}: {str(error)[:200]}")
        else:
            verdict = "" if agrees(got) else ", and is wrong"
            print(f"  TVM's front end compiles in {seconds:.1f} s and runs in {latency * 1000:.0f} ms{verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; by default all")
    parser.add_argument("--without-front-end", action="store_true")
    options = parser.parse_args()
    cores = os.cpu_count()
    os.environ["TVM_NUM_THREADS"] = str(cores)
    for name in options.models or MODELS:
        measure(name, cores, not options.without_front_end)


if __name__ == "__main__":
    main()
