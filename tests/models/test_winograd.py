import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from wsitool.models.two_stage.winograd import convolve_winograd, transform_kernels


@given(height=st.integers(1, 15), width=st.integers(1, 15), bias=st.booleans())
def test_winograd_matches_conv2d_outputs_and_gradients(height, width, bias):
    torch.manual_seed(0)
    convolution = nn.Conv2d(5, 7, 3, padding=1, bias=bias)
    images = torch.randn(2, 5, height, width, requires_grad=True)
    actual = convolve_winograd(transform_kernels(convolution.weight), convolution.bias, images)
    expected, output_gradient = convolution(images), torch.randn(2, 7, height, width) / 10
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(result, [images, *convolution.parameters()], output_gradient)
        for result in (actual, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=5e-5, rtol=0)
