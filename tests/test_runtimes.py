"""Small models in OpenVINO and in OpenCV's dnn module. `runtimes.py` tries many more."""

import pytest
import runtimes
import torch
from torch import nn

import torchferry


class Excited(nn.Module):
    """A MobileNetV3 block. OpenCV can take its gate for a HardSwish."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.Hardswish(), nn.MaxPool2d(2))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())

    def forward(self, x):
        x = self.features(x)
        return nn.functional.interpolate(self.gate(x) * x, scale_factor=2, mode="bilinear")


MODELS = {
    "excited": (Excited, lambda batch, length: (torch.randn(batch, 3, 20, 20),), {0: "batch"}),
    **{name: runtimes.MODELS[name] for name in ("lstm", "transformer_layer", "llama")},
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("runtime", runtimes.RUNTIMES)
def test_another_runtime_gives_the_models_answers(tmp_path, runtime, name):
    pytest.importorskip(runtime)
    build, inputs, axes = MODELS[name]
    model, example = build().eval(), inputs(2, 12)
    names = [f"x{n}" for n, _ in enumerate(example)]
    result = torchferry.export(model, example, input_names=names, dynamic_axes=dict.fromkeys(names, axes), verify=False)
    with torch.no_grad():
        cases = [(args, model(*args)) for args in (inputs(1, 7), inputs(3, 19))]
    for opset, external_data in [(11, False), (20, True)]:
        result.save(tmp_path / "m.onnx", opset_version=opset, external_data=external_data)
        runtimes.compare(runtime, tmp_path / "m.onnx", names, cases)
