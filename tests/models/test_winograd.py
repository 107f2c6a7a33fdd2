import pytest
import torch
from torch.nn import functional

from normsweep.models import winograd

MEMORY_FORMATS = [torch.contiguous_format, torch.channels_last]


def compute_output_and_gradients(convolve, x, weight, gradient):
    inputs = x.detach().requires_grad_(), weight.detach().requires_grad_()
    output = convolve(*inputs)
    return output, *torch.autograd.grad(output, inputs, gradient)


@pytest.mark.parametrize("memory_format", MEMORY_FORMATS)
@pytest.mark.parametrize("mean", [0, 300])
@pytest.mark.parametrize("shape", [(1, 64, 32, 32), (3, 5, 8, 12), (2, 3, 4, 4)])
@pytest.mark.parametrize("tile_size", [2, 4])
def test_output_and_gradients_match_conv2d_in_float64(tile_size, shape, mean, memory_format):
    torch.manual_seed(0)
    tensors = [torch.randn(shape) + mean, torch.randn(7, shape[1], 3, 3)]
    tensors.append(torch.randn(shape[0], 7, *shape[2:]))
    actual = compute_output_and_gradients(
        lambda x, weight: winograd.convolve(x, weight, tile_size),
        *(tensor.contiguous(memory_format=memory_format) for tensor in tensors),
    )
    expected = compute_output_and_gradients(
        lambda x, weight: functional.conv2d(x, weight, padding=1),
        *(tensor.double() for tensor in tensors),
    )
    for result, reference in zip(actual, expected, strict=True):
        assert result.is_contiguous(memory_format=memory_format)
        assert (result - reference).norm() < 1e-5 * reference.norm()


def test_a_sample_does_not_depend_on_the_rest_of_its_batch():
    x, weight = torch.randn(3, 8, 8, 8), torch.randn(8, 8, 3, 3)
    x[0] = torch.nan
    assert torch.equal(winograd.convolve(x, weight, 4)[1:2], winograd.convolve(x[1:2], weight, 4))


@pytest.fixture
def fast_matmul(monkeypatch):
    monkeypatch.setattr(winograd, "_has_fast_matmul", lambda: True)


@pytest.mark.parametrize(
    ("channels", "size", "expected"),
    [
        (64, (64, 64), 4),
        (256, (16, 16), 2),
        (128, (34, 32), 2),
        (128, (33, 32), None),
        (16, (64, 64), None),
        (512, (8, 8), None),
        (64, (256, 256), None),
    ],
)
def test_tile_size_depends_on_the_layer_shape(fast_matmul, channels, size, expected):
    x, weight = torch.empty(1, channels, *size), torch.empty(channels, channels, 3, 3)
    assert winograd.select_tile_size(x, weight) == expected


def test_groups_other_dtypes_and_other_devices_use_conv2d(fast_matmul):
    x, weight = torch.empty(1, 128, 32, 32), torch.empty(128, 128, 3, 3)
    assert winograd.select_tile_size(x, weight) == 4
    assert winograd.select_tile_size(x, weight[:, :64]) is None
    assert winograd.select_tile_size(x.double(), weight.double()) is None
    assert winograd.select_tile_size(x.to("meta"), weight.to("meta")) is None
    with torch.autocast("cpu", torch.bfloat16):
        assert winograd.select_tile_size(x, weight) is None
