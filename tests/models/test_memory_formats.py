import pytest
import torch

from normsweep.models.memory_formats import to_channels_last, to_contiguous

CONVERSIONS = [(to_channels_last, torch.channels_last), (to_contiguous, torch.contiguous_format)]
INPUT_LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x.repeat_interleave(2, 3)[..., ::2],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 16, 8, 8), (3, 5, 7, 9), (2, 1, 4, 6), (2, 6, 1, 1)])
@pytest.mark.parametrize("input_layout", INPUT_LAYOUTS)
@pytest.mark.parametrize(("convert", "memory_format"), CONVERSIONS)
def test_conversion_preserves_values_and_gradients(
    convert, memory_format, input_layout, shape, dtype
):
    x, gradient = torch.randn(shape, dtype=dtype, requires_grad=True), torch.randn(shape).to(dtype)
    converted = convert(INPUT_LAYOUTS[input_layout](x))
    assert converted.is_contiguous(memory_format=memory_format)
    assert torch.equal(converted, x)
    assert torch.equal(*torch.autograd.grad(converted, x, gradient), gradient)
