import torch
from torch import nn

from wsitool.models.stored_names import keep_stored_names


class RenamedModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(2, 2, bias=False)
        self.encoder_scale = nn.Parameter(torch.rand(2))
        self.kernel = nn.Parameter(torch.rand(2))
        keep_stored_names(self, encoder="first", kernel="taps")


def test_state_dict_uses_stored_names():
    names = nn.Sequential(RenamedModule()).state_dict().keys()
    assert names == {"0.first.weight", "0.encoder_scale", "0.taps"}


def test_load_state_dict_reads_stored_names():
    source, destination = nn.Sequential(RenamedModule()), nn.Sequential(RenamedModule())
    destination.load_state_dict(source.state_dict())
    torch.testing.assert_close(list(destination.parameters()), list(source.parameters()))
