"""Greedy generation in ONNX Runtime, beside transformers' `generate()`.

python examples/generate.py distilbert/distilgpt2 "The ferry left the harbour and"
python examples/generate.py google-t5/t5-small "translate English to German: The ferry leaves at dawn."
python examples/generate.py openai/whisper-tiny speech.wav
"""

import subprocess
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np
import onnxruntime
import transformers


def run(session, feeds):
    """Feed a file those inputs that it has. Each `present` comes back as the next `past_key_values`."""
    results = session.run(None, {port.name: feeds[port.name] for port in session.get_inputs()})
    names = [port.name.replace("present", "past_key_values") for port in session.get_outputs()]
    return dict(zip(names, results, strict=True))


def greedy(path, prompt, source=None, *, steps, end, adjust=lambda tokens, logits: logits):
    """Continue `prompt`, a batch of one. `source` is the encoder's input, if the model has an encoder."""
    decoder = onnxruntime.InferenceSession(path)
    feeds = {
        port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for port in decoder.get_inputs()
        if port.name.startswith("past_key_values")
    }
    if source:
        feeds |= run(onnxruntime.InferenceSession(Path(path).with_suffix(".encoder.onnx")), source)
        feeds["encoder_hidden_states"] = feeds["last_hidden_state"]
        feeds["encoder_attention_mask"] = source.get("attention_mask")
    tokens, new = list(prompt), len(prompt)
    for _ in range(steps):
        feeds["input_ids"] = np.array([tokens[-new:]])
        feeds["attention_mask"] = np.ones((1, len(tokens)), np.int64)
        feeds["position_ids"] = np.arange(len(tokens))[None, -new:]
        feeds |= run(decoder, feeds)
        tokens.append(int(adjust(tokens, feeds["logits"][0, -1]).argmax()))
        new = 1
        if tokens[-1] == end:
            break
    return tokens


def both_ways(name, given, folder, steps=40):
    """The tokens from ONNX Runtime, and those from `generate()`. `given` is a text, or sound at 16 kHz."""
    path = Path(folder, "model.onnx")
    subprocess.run([sys.executable, "-m", "torchferry", "export", f"hf:{name}", "-o", path], check=True)
    config = transformers.AutoConfig.from_pretrained(name)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype="float32")
    settings, options = model.generation_config, {}
    if isinstance(given, str):
        inputs = transformers.AutoTokenizer.from_pretrained(name)(given, return_tensors="pt")
        prompt = [settings.decoder_start_token_id] if config.is_encoder_decoder else inputs["input_ids"][0].tolist()
    else:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        inputs = extractor(given, sampling_rate=16000, return_tensors="pt")
        options = {"language": "en", "task": "transcribe"}
        task = [settings.lang_to_id["<|en|>"], settings.task_to_id["transcribe"], settings.no_timestamps_token_id]
        prompt = [settings.decoder_start_token_id, *task]

    def suppress(tokens, logits):
        """Whisper's generation config forbids some tokens, and some more at the start."""
        at_start = settings.begin_suppress_tokens if len(tokens) == len(prompt) else None
        logits[[*(settings.suppress_tokens or ()), *(at_start or ())]] = -np.inf
        return logits

    source = {key: x.numpy() for key, x in inputs.items()} if config.is_encoder_decoder else None
    ours = greedy(path, prompt, source, steps=steps, end=settings.eos_token_id, adjust=suppress)
    options |= {"do_sample": False, "num_beams": 1, "max_new_tokens": steps, "return_dict_in_generate": True}
    return ours, model.generate(**inputs, **options).sequences[0].tolist()


def sound(path):
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (16000, 1, 2):
            sys.exit("The sound must be mono, in 16 bits, at 16 kHz.")
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15


if __name__ == "__main__":
    name, given = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = both_ways(name, sound(given) if given.endswith(".wav") else given, folder)
    print(transformers.AutoTokenizer.from_pretrained(name).decode(ours))
    print(f"{len(ours)} tokens, {'the same as' if ours == theirs else 'NOT the same as'} generate()'s.")
    sys.exit(ours != theirs)
