"""Time and extra private memory of exporting and verifying a Llama with tied weights.

    python benchmarks/large.py --layers 11 [--meta] [--dtype bfloat16]

The model has 0.52 GB of embeddings and 0.24 GB for each layer, in float32. Memory is the peak of anonymous
resident memory, sampled every 20 ms, over what the process holds once the model is built. Linux only.
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import psutil
import torch
import transformers

import torchferry


def private_memory():
    info = psutil.Process().memory_info()
    return info.rss - info.shared


def measure(model, folder, **options):
    samples, done = [private_memory()], threading.Event()

    def watch():
        while not done.wait(0.02):
            samples.append(private_memory())

    threading.Thread(target=watch, daemon=True).start()
    start, used, ids = time.perf_counter(), time.process_time(), torch.randint(1000, (2, 16))
    result = torchferry.export(model, ids, folder / "m.onnx", dynamic_shapes=({0: "batch", 1: "seq"},), **options)
    done.set()
    size = sum(file.stat().st_size for file in folder.glob("m.onnx*"))
    seconds = f"{time.perf_counter() - start:.1f} s ({time.process_time() - used:.1f} s of CPU)"
    print(f"{size / 1e9:.2f} GB in {seconds}, {(max(samples) - samples[0]) >> 20} MB extra")
    print(result.verification)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=11)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--meta", action="store_true", help="then export again, from the meta device and safetensors")
    options = parser.parse_args()
    torch.set_num_threads(1)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        num_hidden_layers=options.layers, vocab_size=64000, tie_word_embeddings=True, use_cache=False, **sizes
    )

    def hollow():
        with torchferry.parameters_on_meta():
            return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype))

    model = hollow()
    state = {name: torch.empty_like(x, device="cpu").uniform_(-0.03, 0.03) for name, x in model.named_parameters()}
    model.load_state_dict(state, strict=False, assign=True)
    model.tie_weights()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure(model, folder)
        if options.meta:
            for file in folder.iterdir():
                file.unlink()
            model.save_pretrained(folder / "checkpoint", max_shard_size="1GB")
            del model, state
            measure(hollow(), folder, weights=folder / "checkpoint")


if __name__ == "__main__":
    main()
