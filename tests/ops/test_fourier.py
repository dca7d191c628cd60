import pytest
import torch
from harness import check, exported, operators, run
from hypothesis import given, settings
from hypothesis import strategies as st

R = torch.randn
each_form = pytest.mark.parametrize("opset", [9, 17, 20])


def C(*shape):
    return R(*shape, dtype=torch.complex64)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    kind=st.sampled_from(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]),
    axes=st.lists(st.integers(0, 2), min_size=1, max_size=3, unique=True),
    sizes=st.none() | st.lists(st.sampled_from([-1, 1, 4, 7]), min_size=3, max_size=3),
    norm=st.sampled_from([None, "forward", "ortho"]),
    real=st.booleans(),
    opset=st.sampled_from([9, 13, 17, 20]),
)
def test_transforms_at_dynamic_sizes(kind, axes, sizes, norm, real, opset):
    make = R if real or kind in ("rfft", "ihfft") else C
    function = getattr(torch.fft, f"{kind}n")
    check(lambda x: function(x, sizes and sizes[: len(axes)], axes, norm), make(3, 4, 5), make(2, 9, 8), opset=opset)


@pytest.mark.parametrize(("length", "opset"), [(400, 20), (1031, 11), (4096, 20), (16000, 11), (100003, 17)])
def test_long_transforms_keep_their_precision(length, opset):
    x = R(length)
    (got,) = run(exported(lambda x: torch.fft.rfft(x, norm="ortho"), (x,), opset_version=opset), (x,))
    assert (got - torch.view_as_real(torch.fft.rfft(x.double(), norm="ortho"))).abs().max() < 2e-5


@each_form
def test_float64(opset):
    check(lambda x: torch.fft.irfft(torch.fft.rfft(x) * 1j), *(R(n, 8).double() for n in (3, 1)), opset=opset)


@each_form
def test_real_bins_have_the_angle_that_pytorch_gives(opset):
    check(lambda x: torch.fft.rfft(x).angle(), R(20, 6), R(20, 16), R(20, 10), opset=opset)


def test_power_of_two_is_one_dft_node_and_other_short_lengths_are_products():
    assert operators(check(torch.fft.rfft, R(2, 64))).count("DFT") == 1
    assert operators(check(torch.fft.rfft, R(2, 60))).count("MatMul") == 2


def test_low_level_transforms():
    aten = torch.ops.aten

    def model(x):
        half = aten._fft_r2c(x, [0, 1], 1, True)
        return aten._fft_c2r(half, [0, 1], 2, x.shape[1]), aten._fft_c2c(aten._fft_r2c(x, [1], 0, False), [0], 2, False)

    check(model, R(3, 4), R(2, 7))


def test_shifts_and_frequencies():
    def model(x):
        fft = torch.fft
        return fft.fftshift(x), fft.ifftshift(x, 1), fft.fftfreq(x.shape[0], 0.1), fft.rfftfreq(x.shape[1])

    check(model, C(3, 4), C(6, 5), C(1, 1))


@each_form
@pytest.mark.parametrize(
    "how",
    [
        {"n_fft": 16, "window": torch.hann_window(16)},
        {"n_fft": 15, "hop_length": 4, "win_length": 10, "normalized": True, "pad_mode": "constant"},
        {"n_fft": 12, "win_length": 8, "window": R(8), "center": False, "align_to_window": True, "onesided": False},
        {"n_fft": 8, "hop_length": 11, "window": C(8), "center": False},
        {"n_fft": 8, "window": R(8), "return_complex": False},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_stft(opset, how):
    check(lambda x: torch.stft(x, **{"return_complex": True} | how), R(2, 40), R(1, 67), R(3, 16), opset=opset)


@each_form
@pytest.mark.parametrize(
    ("bins", "how"),
    [
        (9, {"n_fft": 16, "window": torch.hann_window(16)}),
        (8, {"n_fft": 15, "hop_length": 4, "win_length": 10, "normalized": True, "length": 26}),
        (12, {"n_fft": 12, "hop_length": 5, "window": torch.rand(12) + 1, "center": False}),
        (8, {"n_fft": 8, "window": C(8) * 0.1 + 1, "return_complex": True}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_istft(opset, bins, how):
    check(lambda z: torch.istft(z, **how), C(2, bins, 9), C(1, bins, 7), C(3, bins, 12), opset=opset)


def test_round_trip_to_the_length_of_the_input():
    window = torch.hann_window(16)

    def model(x):
        return torch.istft(torch.stft(x, 16, window=window, return_complex=True), 16, window=window, length=x.shape[0])

    check(model, R(50), R(33), R(64))
