"""Export time, extra memory, node count and latency, beside both torch.onnx exporters.

    python benchmarks/export_speed.py [MODEL ...]

Every export runs on one thread in a process of its own, and its time includes importing the exporter.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings

import psutil
import torch
import torchvision
import transformers

EXPORTERS = ("torchferry", "verified", "dynamo=False", "dynamo=True")
PEERS = EXPORTERS[2:]


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def images(name):
    return torchvision.models.get_model(name), {"image": torch.randn(2, 3, 224, 224)}, {0: "batch"}


def tokens(head, kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    ids = torch.randint(5, 1000, (2, 48))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return FirstOutput(head.from_config(config, dtype=torch.float32)), inputs, {0: "batch", 1: "sequence"}


QWEN = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 24, "vocab_size": 32000}
MODELS = {
    "resnet34": lambda: images("resnet34"),
    "efficientnet_b0": lambda: images("efficientnet_b0"),
    "vit_b_32": lambda: images("vit_b_32"),
    "distilbert": lambda: tokens(transformers.AutoModel, "distilbert"),
    "roberta": lambda: tokens(transformers.AutoModel, "roberta"),
    "qwen2": lambda: tokens(
        transformers.AutoModelForCausalLM, "qwen2", num_attention_heads=8, num_key_value_heads=2, **QWEN
    ),
}


def built(name):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, inputs, axes = MODELS[name]()
    return model.eval(), inputs, axes


def export(name, exporter, path, started):
    warnings.simplefilter("ignore")
    model, inputs, axes = built(name)
    args, options = tuple(inputs.values()), {"input_names": list(inputs), "opset_version": 20}
    if exporter == "dynamo=False":
        options["dynamic_axes"] = dict.fromkeys(inputs, axes)
    else:
        options["dynamic_shapes"] = [axes] * len(args)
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
        return {"seconds": job.result(), "extra MB": (peak - before) / 2**20}


def measured_graphs(name, paths):
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {exporter: onnxruntime.InferenceSession(path, options) for exporter, path in paths.items()}
    feeds = {key: tensor.numpy() for key, tensor in built(name)[1].items()}

    def milliseconds(session):
        start = time.perf_counter()
        session.run(None, feeds)
        return 1000 * (time.perf_counter() - start)

    rounds = [list(map(milliseconds, sessions.values())) for _ in range(11)]
    for (exporter, path), times in zip(paths.items(), zip(*rounds, strict=True), strict=True):
        nodes = onnx.load(path, load_external_data=False).graph.node
        yield exporter, {"nodes": sum(node.op_type != "Constant" for node in nodes), "run ms": statistics.median(times)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(MODELS), help=", ".join(MODELS))
    results = []
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            paths = {exporter: f"{folder}/{n}.onnx" for n, exporter in enumerate(EXPORTERS)}
            rows = {exporter: measured_export(name, exporter, path) for exporter, path in paths.items()}
            del paths["verified"]
            for exporter, figures in measured_graphs(name, paths):
                rows[exporter] |= figures
        for exporter, row in rows.items():
            print(f"{name:16}{exporter:14}", *(f"{value:8.4g} {key}" for key, value in row.items()), flush=True)
        results.append(rows)
    print("Geometric means of the peer's figure over ours:")
    for ours in EXPORTERS[:2]:
        for peer in PEERS:
            means = {
                key: statistics.geometric_mean(r[peer][key] / max(r[ours][key], 1e-3) for r in results)
                for key in results[0][ours]
            }
            print(f"{ours:16}{peer:14}", *(f"{value:7.2f}x {key}" for key, value in means.items()))


if __name__ == "__main__":
    main()
