"""The subcommands and their options. Each imports its work when it runs, so `--help` is quick."""

import atexit
import gc
from pathlib import Path
from typing import Annotated

import typer

from torchferry.cli import inspecting, specs
from torchferry.cli.request import Request
from torchferry.cli.terminal import session
from torchferry.paths import expanded
from torchferry.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # Shapes have square brackets, and so may the user's arguments in an error.
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda word: word.lower().replace("_", "-"),
    },
    epilog="Exit codes: 0 done, 1 the file differs from the model, 2 wrong use or a bad file, 3 the export is blocked.",
)

_MODEL = "file.py:name, package.module:name, model.pt, model.pt2, hf:NAME, a folder, timm:NAME or torchvision:NAME."
_INPUT = "One input, such as 'x:float32[batch=2,3]', where a named axis is dynamic; or a .npz or .safetensors file."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL, show_default=False)]
File = Annotated[Path, typer.Argument(metavar="FILE", parser=expanded, help="An ONNX file.", show_default=False)]
Inputs = Annotated[
    list[str] | None, typer.Option("--input", "-i", metavar="SPEC", help=f"{_INPUT} Repeat it for more.")
]
Weights = Annotated[
    Path | None,
    typer.Option("--weights", "-w", metavar="PATH", parser=expanded, help="Load these: safetensors or a state dict."),
]
WeightsKey = Annotated[str | None, typer.Option(metavar="KEY", help="Where the state dict is in the checkpoint.")]
DType = Annotated[str | None, typer.Option(metavar="TYPE", help="Cast the model. hf: models default to float32.")]
Pretrained = Annotated[bool, typer.Option(help="Give a hub model its trained weights.")]
Cache = Annotated[bool, typer.Option(help="Let a hub model that generates take and return its KV cache.")]
Trust = Annotated[bool, typer.Option("--trust-code", help="Run code from a hub repository, or pickles in a .pt2.")]
Opset = Annotated[
    int | None, typer.Option("--opset", "--opset-version", metavar="N", help="9 to 28. The default is 20.")
]
Table = Annotated[str | None, typer.Option(metavar="file.py:name", help="A dict of translations for operators.")]
Kernels = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", parser=expanded, help="ONNX Runtime's kernels for custom operators."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, also after an error.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"torchferry {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Export PyTorch models to ONNX, at any opset: fast, verified, and never silently wrong."""


@app.command()
def export(
    model: Model,
    output: Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="m.onnx, or m.so to compile with TVM.")],
    inputs: Inputs = None,
    opset: Opset = None,
    weights: Weights = None,
    weights_key: WeightsKey = None,
    dtype: DType = None,
    output_name: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Name the next output.")] = None,
    external_data: Annotated[bool | None, typer.Option(help="Weights in a second file. Default: past 2 GB.")] = None,
    translations: Table = None,
    custom_op_library: Kernels = None,
    custom_opset: Annotated[list[str] | None, typer.Option(metavar="DOMAIN=N", help="A domain's version.")] = None,
    aten_fallback: Annotated[
        bool, typer.Option("--aten-fallback", help="Write ATen nodes for what ONNX lacks.")
    ] = False,
    target: Annotated[str | None, typer.Option(metavar="JSON", help="For a library: TVM's target.")] = None,
    verify: Annotated[bool, typer.Option(help="Compare the file with the model at several sizes.")] = True,
    pretrained: Pretrained = True,
    cache: Cache = True,
    trust_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Export a model, and verify the file."""
    with session(as_json) as terminal:
        request = Request(model, inputs, weights, weights_key, dtype, pretrained, cache, trust_code)
        with terminal.working("Importing PyTorch"):
            from torchferry.cli import exporting
        options = {
            "opset_version": opset,
            "external_data": external_data,
            "custom_op_libraries": custom_op_library,
            "custom_opsets": custom_opset and specs.domain_versions(custom_opset),
            "operator_export_type": "ONNX_ATEN_FALLBACK" if aten_fallback else None,
            "target": target,
        }
        exporting.export(terminal, request, output, output_name or [], verify, translations, options)


@app.command()
def verify(
    model: Model,
    file: File,
    inputs: Inputs = None,
    custom_op_library: Kernels = None,
    weights: Weights = None,
    weights_key: WeightsKey = None,
    dtype: DType = None,
    pretrained: Pretrained = True,
    cache: Cache = True,
    trust_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Compare any ONNX file with a model."""
    with session(as_json) as terminal:
        request = Request(model, inputs, weights, weights_key, dtype, pretrained, cache, trust_code)
        found = inspecting.read_whole(file)
        with terminal.working("Importing PyTorch"):
            from torchferry.cli import verifying
        verifying.verify(terminal, request, found, custom_op_library or [])


@app.command()
def check(
    model: Model,
    inputs: Inputs = None,
    opset: Annotated[int | None, typer.Option(metavar="N", help="List what blocks this opset.")] = None,
    translations: Table = None,
    weights: Weights = None,
    weights_key: WeightsKey = None,
    dtype: DType = None,
    pretrained: Pretrained = True,
    cache: Cache = True,
    trust_code: Trust = False,
    as_json: Json = False,
) -> None:
    """List a model's blockers and its lowest opset. Writes nothing."""
    with session(as_json) as terminal:
        request = Request(model, inputs, weights, weights_key, dtype, pretrained, cache, trust_code)
        with terminal.working("Importing PyTorch"):
            from torchferry.cli import exporting
        exporting.check(terminal, request, opset, translations)


@app.command()
def inspect(file: File, as_json: Json = False) -> None:
    """Show an ONNX file's inputs, outputs, opset, operators and size."""
    with session(as_json) as terminal:
        inspecting.inspect(terminal, file)


def main() -> None:
    # The libraries' objects live to the end. Walking them, as they load and at exit, is a quarter of a short export.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app(prog_name="torchferry")
