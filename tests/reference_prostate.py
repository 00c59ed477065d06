"""A literal torchvision implementation of the prostate paper's network, as a test reference."""

import torch
import torchvision
from torch import nn
from torch.nn import functional

from wsitool.models.base import ModelShape
from wsitool.models.two_stage.stage import Stage, StageSettings

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def build_stage(architecture, tile_size, class_count=2, **settings):
    """Return a `Stage` with random weights and non-default BatchNorm statistics."""
    backbone = {"architecture": architecture, "mean": MEAN, "std": STD}
    stage = Stage(ModelShape(tile_size, class_count, 1, backbone), StageSettings(**settings))
    for module in stage.modules():
        if isinstance(module, nn.BatchNorm2d):
            for values in (module.running_var, module.weight.data):
                values.uniform_(0.7, 1.3)
            module.running_mean.uniform_(-0.1, 0.1)
    return stage


class ReferenceStage(nn.Module):
    """The reference network, with a copy of `stage`'s weights and frozen as for fine-tuning."""

    def __init__(self, stage):
        super().__init__()
        self.features = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["A"], True)
        self.features.load_state_dict(stage.backbone.network.features.state_dict())
        self.features.eval()[:15].requires_grad_(False)
        self.reduce, self.embed = nn.Conv2d(512, 64, 1), nn.Linear(1024, 1024)
        self.attention_hidden, self.attention_output = (
            nn.Linear(1024, 512, False),
            nn.Linear(512, len(stage.head.bias), False),
        )
        self.head = nn.Linear(1024, len(stage.head.bias))
        layers = self.reduce, self.embed, self.attention_hidden, self.attention_output, self.head
        source_layers = stage.embed[0], stage.embed[3], stage.score[0], stage.score[2], stage.head
        for layer, source in zip(layers, source_layers, strict=True):
            layer.load_state_dict(source.state_dict())

    def forward(self, tiles, keep_mask=None, mean_rgb=None):
        pixels = tiles.float()
        if keep_mask is not None:
            pixels[~keep_mask] = mean_rgb.float()
        images = ((pixels / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)
        maps = functional.adaptive_avg_pool2d(self.features(images.contiguous()), 4)
        embeddings = self.embed(self.reduce(maps).relu().flatten(1)).relu()
        attention = self.attention_output(self.attention_hidden(embeddings).tanh()).softmax(0)
        return torch.stack(
            [
                self.head(column @ embeddings)[class_index]
                for class_index, column in enumerate(attention.T)
            ]
        )
