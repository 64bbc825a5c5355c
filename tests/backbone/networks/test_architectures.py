import pytest
import torch
from torch.nn import functional

from backbone.networks.architectures import ARCHITECTURES
from backbone.networks.resnet import DropBlock
from tests.backbone.toys import with_used_batch_norm


@pytest.mark.parametrize(
    ("name", "size", "dim", "parameters"),
    [
        ("conv4", 28, 64, 112_832),
        ("conv4", 84, 1600, 112_832),
        ("resnet12", 32, 640, 12_424_320),
        ("resnet12-narrow", 84, 512, 7_996_800),
        ("resnet18", 32, 640, 26_254_080),
    ],
)
def test_networks_have_their_known_sizes(name, size, dim, parameters):
    with torch.device("meta"):
        network = ARCHITECTURES[name](size)
        assert network(torch.empty(2, 3, size, size)).shape == (2, dim)
    assert sum(each.numel() for each in network.parameters()) == parameters


def test_resnet_computes_the_published_block():
    network = with_used_batch_norm(ARCHITECTURES["resnet12-narrow"](32), 32)
    maps = images = torch.randn(2, 3, 32, 32)
    for (block,) in network.children():
        branch = functional.leaky_relu(block.bn1(block.conv1(maps)), 0.1)
        branch = functional.leaky_relu(block.bn2(block.conv2(branch)), 0.1)
        total = block.bn3(block.conv3(branch)) + block.downsample(maps)
        maps = functional.max_pool2d(functional.leaky_relu(total, 0.1), 2)
    torch.testing.assert_close(network(images), maps.mean((2, 3)))


def test_dropblock_zeroes_squares_at_its_rate_and_keeps_the_mean():
    torch.manual_seed(0)
    layer, ones = DropBlock(5), torch.ones(50, 40, 10, 10)
    assert torch.equal(layer(ones), ones)  # its strength starts at zero
    layer.strength.fill_(1)
    out = layer(ones)
    dropped = (out == 0).float()
    assert 0.08 < dropped.mean() < 0.11 and out.mean().item() == pytest.approx(1, abs=1e-4)
    corners = (functional.avg_pool2d(dropped, 5, 1) == 1).float()
    assert torch.equal(functional.max_pool2d(functional.pad(corners, [4] * 4), 5, 1), dropped)
    assert torch.equal(layer.eval()(ones), ones)
