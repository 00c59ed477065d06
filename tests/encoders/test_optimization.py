import pytest
import timm
import torch
from torch import nn

from wsitool.encoders.optimization import optimize_for_inference


class ReusedConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, images):
        feature_map = self.convolution(images)
        return feature_map + self.norm(feature_map)


@pytest.mark.parametrize(
    ("name", "is_folded"),
    [
        ("test_resnet", True),
        ("test_efficientnet", True),  # norms that include the activation; depthwise convolutions
        ("test_byobnet", True),
        ("test_convnext", True),
        ("test_nfnet", True),  # convolutions that standardize their weights
        ("reused", False),
    ],
)
def test_optimization_preserves_output(name, is_folded):
    torch.manual_seed(0)
    network = ReusedConvolution() if name == "reused" else timm.create_model(name, num_classes=0)
    for module in network.eval().modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.running_mean, module.running_var, module.weight.data):
                values.uniform_(0.5, 1.5)
    images = torch.randn(5, 3, 64, 64)
    expected = network(images).detach()
    optimize_for_inference(network, 64, torch.float32)
    torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=1e-4)
    assert any(isinstance(module, nn.BatchNorm2d) for module in network.modules()) != is_folded
