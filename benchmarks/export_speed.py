"""Export time, extra memory, node count and latency, beside both torch.onnx exporters.

    python benchmarks/export_speed.py [CASE ...] [--plot docs/speed.png]

Every export runs on one thread in a process of its own, and its time includes importing the exporter.
"""

import argparse
import concurrent.futures
import itertools
import math
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings

import psutil
import torch
from cases import FEATURES, MODELS, built

EXPORTERS = ("torchferry", "verified", "dynamo=False", "dynamo=True")
PEERS = EXPORTERS[2:]


def export(name, exporter, path, started):
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # A peer that fails prints its whole graph.
    model, inputs, axes, opset, _ = built(name)
    args, options = tuple(inputs.values()), {"input_names": list(inputs), "opset_version": opset}
    if exporter == "dynamo=False":
        options["dynamic_axes"] = dict(zip(inputs, axes, strict=True))
    elif isinstance(model, torch.nn.Module):
        options["dynamic_shapes"] = axes
    started.put((os.getpid(), anonymous_memory(psutil.Process())))
    start = time.perf_counter()
    if exporter in PEERS:
        torch.onnx.export(model, args, path, dynamo=exporter == "dynamo=True", verbose=False, **options)
    else:
        import torchferry

        torchferry.export(model, args, path, verify=exporter == "verified", **options)
    return time.perf_counter() - start


def anonymous_memory(process):
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def measured_export(name, exporter, path):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        job = pool.submit(export, name, exporter, path, started := manager.Queue())
        pid, before = started.get(timeout=600)
        peak, child = before, psutil.Process(pid)
        while concurrent.futures.wait([job], timeout=0.01).not_done:
            peak = max(peak, anonymous_memory(child))
        if exporter in PEERS and job.exception():
            return {}
        return {"seconds": job.result(), "extra MB": (peak - before) / 2**20}


def measured_graphs(name, paths):
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {exporter: onnxruntime.InferenceSession(path, options) for exporter, path in paths.items()}
    case = built(name)
    feeds = {key: tensor.numpy() for key, tensor in (case.timed or case.inputs).items()}

    def milliseconds(session):
        start = time.perf_counter()
        session.run(None, feeds)
        return 1000 * (time.perf_counter() - start)

    rounds = [list(map(milliseconds, sessions.values())) for _ in range(21)]
    for (exporter, path), times in zip(paths.items(), zip(*rounds, strict=True), strict=True):
        model = onnx.load(path, load_external_data=False)
        nodes = sum(node.op_type != "Constant" for node in model.graph.node)
        opset = next(entry.version for entry in model.opset_import if not entry.domain)
        yield exporter, {"nodes": nodes, "run ms": statistics.median(times), "opset": opset}


def measured(name):
    with tempfile.TemporaryDirectory() as folder:
        paths = {exporter: f"{folder}/{n}.onnx" for n, exporter in enumerate(EXPORTERS)}
        rows = {exporter: measured_export(name, exporter, path) for exporter, path in paths.items()}
        written = {exporter: path for exporter, path in paths.items() if rows[exporter] and exporter != "verified"}
        for exporter, figures in measured_graphs(name, written):
            rows[exporter] |= figures
    for exporter, row in rows.items():
        figures = [f"{value:8.4g} {key}" for key, value in row.items()]
        print(f"{name:18}{exporter:14}", *figures or ["failed"], flush=True)
    return rows


def plot(results, path):
    from matplotlib import pyplot

    panels = {"seconds": "Export time, s", "extra MB": "Extra memory, MB", "nodes": "Nodes"}
    labels = ("torchferry", "torchferry, verifying", *(f"torch.onnx, {peer}" for peer in PEERS))
    colours = ("#0b5cad", "#86b6e6", "#d9822b", "#7a7a7a")
    figure, charts = pyplot.subplots(1, 3, figsize=(11, 1 + 0.7 * len(results)), sharey=True, layout="constrained")
    for chart, (key, title) in zip(charts, panels.items(), strict=True):
        for place, exporter in enumerate(EXPORTERS):
            values = [rows[exporter].get(key, math.nan) for rows in results.values()]
            heights = [row + 0.21 * (place - 1.5) for row in range(len(values))]
            bars = chart.barh(heights, values, 0.2, color=colours[place], label=labels[place])
            chart.bar_label(bars, fmt="%.2f" if key == "seconds" else "%.0f", fontsize=7, padding=2)
        chart.set_title(title)
        chart.margins(x=0.12)
        chart.spines[["top", "right"]].set_visible(False)
    charts[0].set_yticks(range(len(results)), list(results))
    charts[0].invert_yaxis()
    figure.legend(*charts[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def main():
    cases = [*MODELS, *FEATURES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=cases, help=", ".join(cases))
    parser.add_argument("--plot", metavar="FILE", help="draw the plain models' figures; needs matplotlib")
    options = parser.parse_args()
    results = {name: measured(name) for name in options.cases}
    plain = {name: rows for name, rows in results.items() if name in MODELS}
    if not plain:
        return
    print("Geometric means over the plain models, of the peer's figure over ours:")
    for ours, peer in itertools.product(EXPORTERS[:2], PEERS):
        keys = ("seconds", "extra MB", *("nodes", "run ms") * (ours != "verified"))
        ratios = {key: [rows[peer][key] / max(rows[ours][key], 1e-3) for rows in plain.values()] for key in keys}
        print(f"{ours:18}{peer:14}", *(f"{statistics.geometric_mean(x):7.2f}x {key}" for key, x in ratios.items()))
    if options.plot:
        plot(plain, options.plot)


if __name__ == "__main__":
    main()
