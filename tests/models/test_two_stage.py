import pytest
import timm
import torch
from torch.nn import functional

from tests.networks import compute_slide_loss
from tests.reference_prostate import MEAN, STD, ReferenceStage, build_stage
from wsitool.errors import UsageError
from wsitool.models.base import Bag, sample_keep_mask
from wsitool.models.two_stage import stage as stage_module
from wsitool.models.two_stage.backbone import Backbone
from wsitool.models.two_stage.stage import StageSettings, Standardizer

MEAN_RGB = torch.tensor([200, 150, 190])


def make_tiles(tile_count, tile_size):
    return torch.randint(256, (tile_count, tile_size, tile_size, 3), dtype=torch.uint8)


def to_bags(tiles):
    return [Bag(tiles, torch.zeros(len(tiles), 2))]


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tile_size", "activation_mode"),
    [pytest.param(128, "cached", marks=pytest.mark.benchmark), (160, "recomputed")],
)
def test_fine_tuning_matches_reference_loss_and_gradients(monkeypatch, tile_size, activation_mode):
    tile_count = 3
    stage, tiles, target = (
        build_stage("vgg11_bn", tile_size, 3),
        make_tiles(tile_count, tile_size),
        torch.tensor(2),
    )
    reference, keep_mask = ReferenceStage(stage), torch.arange(tile_count) % 3 != 1
    monkeypatch.setattr("wsitool.models.base.sample_keep_mask", lambda *_: keep_mask)
    if activation_mode == "recomputed":
        monkeypatch.setattr(stage_module, "CPU_CHUNK_PIXELS", tile_size**2)
        monkeypatch.setattr(stage_module, "MAX_UNCHECKPOINTED_PIXELS", 0)
    stage.train().freeze_backbone(True, MEAN_RGB)
    loss = compute_slide_loss(
        stage,
        to_bags(stage.forward_frozen(tiles) if activation_mode == "cached" else tiles),
        target,
    )
    expected = functional.cross_entropy(reference(tiles, keep_mask, MEAN_RGB), target)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    actual_gradients, expected_gradients = (
        torch.autograd.grad(
            value, [weight for weight in model.parameters() if weight.requires_grad]
        )
        for value, model in ((loss, stage), (expected, reference))
    )
    for actual, expected in zip(actual_gradients, expected_gradients, strict=True):
        # The tolerance allows for rounding, which flips a few ReLUs and max-pooling choices.
        assert (actual - expected).norm() <= 1e-2 * expected.norm()
    flat_gradients = (
        torch.cat([gradient.flatten() for gradient in gradients])
        for gradients in (actual_gradients, expected_gradients)
    )
    assert torch.cosine_similarity(*flat_gradients, 0) > 0.99999


@pytest.mark.parametrize("tile_size", [128, 256])
def test_output_shapes_are_independent_of_tile_size(tile_size):
    output = build_stage("test_resnet", tile_size, 3).eval()(to_bags(make_tiles(5, tile_size)))
    assert output.tile_embeddings.shape == (5, 1024)
    torch.testing.assert_close(output.maps[0]["class_attention"].sum(0), torch.ones(3))
    assert output.maps[0]["attention"].sum().item() == pytest.approx(1)


def test_pooled_features_are_channel_means_of_last_three_resnet_stages():
    stage, tiles = build_stage("test_resnet", 64, embedding="pooled"), make_tiles(3, 64)
    reference = timm.create_model("test_resnet", features_only=True).eval()
    reference.load_state_dict(stage.backbone.network.state_dict())
    images = ((tiles / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)
    expected = torch.cat([maps.mean((2, 3)) for maps in reference(images)[-3:]], dim=1)
    torch.testing.assert_close(stage.eval().forward_frozen(tiles).flatten(1), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vgg11_bn", "test_efficientnet", "test_convnext"])
def test_pooled_embedding_sends_gradients_to_fine_tuned_layers(name):
    stage = build_stage(name, 64, 3, embedding="pooled", width=8, mean_weight=0.5)
    stage.train().freeze_backbone(True, MEAN_RGB)
    stage.fit_standardizer([tiles := make_tiles(4, 64)])
    compute_slide_loss(stage, to_bags(tiles), torch.tensor(2)).backward()
    gradients = [parameter.grad for parameter in stage.backbone.fine_tuned_parameters]
    assert 0 < torch.nn.utils.get_total_norm(gradients) < torch.inf


def test_standardizer_adds_floor_to_each_variance():
    standardizer = Standardizer(2)
    standardizer.fit_statistics(torch.tensor([[1.0, 0], [5, 0]]).view(2, 2, 1, 1))
    actual = standardizer(torch.tensor([5.0, 1]).view(1, 2, 1, 1)).flatten()
    assert actual.tolist() == pytest.approx([2 / 4.2**0.5, 1 / 0.2**0.5])


def test_standardizer_of_constant_features_is_finite():
    standardizer, features = Standardizer(2), torch.ones(3, 2, 1, 1)
    standardizer.fit_statistics(features)
    assert not standardizer(features).any()


@pytest.mark.parametrize(("class_count", "expected_weight"), [(2, 0), (3, 0.25)])
def test_mean_pooling_applies_only_to_more_than_two_classes(class_count, expected_weight):
    stage = build_stage("test_resnet", 32, class_count, width=8, mean_weight=0.25).eval()
    stage.score[2].weight.data *= 1e4  # far from uniform attention
    output = stage(to_bags(make_tiles(5, 32) // torch.arange(1, 6).byte().view(5, 1, 1, 1)))
    tile_logits = stage.head(output.tile_embeddings)
    attention_logits = (output.maps[0]["class_attention"] * tile_logits).sum(0)
    expected = attention_logits.lerp(tile_logits.mean(0), expected_weight)
    torch.testing.assert_close(output.logits, expected)


def test_mean_pooling_omits_dropped_tiles(monkeypatch):
    stage = build_stage("test_resnet", 32, 3, width=8, mean_weight=0.5)
    tiles, keep_mask = make_tiles(6, 32), torch.arange(6) % 3 == 0
    monkeypatch.setattr("wsitool.models.base.sample_keep_mask", lambda *_: keep_mask)
    expected = stage.eval()(to_bags(tiles[keep_mask])).logits
    torch.testing.assert_close(stage.train()(to_bags(tiles)).logits, expected)


@pytest.mark.parametrize("mean_weight", [-0.1, 1.0])
def test_mean_weight_out_of_range_is_rejected(mean_weight):
    with pytest.raises(UsageError, match="mean_weight must be at least 0 and below 1"):
        StageSettings(mean_weight=mean_weight)


def test_binary_stage_attention_is_cancer_class_attention():
    (maps,) = build_stage("test_resnet", 64).eval()(to_bags(make_tiles(5, 64))).maps
    torch.testing.assert_close(maps["attention"], maps["class_attention"][:, 1])


def test_evaluation_is_independent_of_tile_order():
    stage, tiles = build_stage("test_resnet", 64), make_tiles(9, 64)
    stage.eval().freeze_backbone(False, MEAN_RGB)
    first, shuffled = stage(to_bags(tiles)), stage(to_bags(tiles[torch.randperm(9)]))
    torch.testing.assert_close(first.logits, shuffled.logits)


def test_tiles_are_dropped_only_in_training():
    stage, tiles = build_stage("test_resnet", 64), make_tiles(9, 64)
    stage.eval().freeze_backbone(False, MEAN_RGB)
    assert len(stage(to_bags(tiles)).tile_embeddings.unique(dim=0)) == 9
    assert len(stage.train()(to_bags(tiles)).tile_embeddings.unique(dim=0)) < 9


def test_keep_mask_drops_requested_fraction():
    assert sample_keep_mask(10_000, 0.3).float().mean() == pytest.approx(0.7, abs=0.02)


def test_keep_mask_keeps_at_least_one_tile():
    assert all(sample_keep_mask(2, 0.999).sum() == 1 for _ in range(20))


def test_empty_bag_raises_value_error():
    with pytest.raises(ValueError, match="empty bag"):
        build_stage("test_resnet", 64)(to_bags(make_tiles(0, 64)))


def test_saved_activations_grow_only_by_input_size(monkeypatch):
    monkeypatch.setattr(stage_module, "CPU_CHUNK_PIXELS", 8 * 64**2)
    monkeypatch.setattr(stage_module, "MAX_UNCHECKPOINTED_PIXELS", 8 * 64**2)
    stage = build_stage("test_resnet", 64, width=8, attention_width=8, instance_dropout=0)
    stage.train().freeze_backbone(True, MEAN_RGB)

    def measure_saved_bytes(tile_count):
        sizes = {}

        def record_size(tensor):
            sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            stage(to_bags(make_tiles(tile_count, 64)))
        return sum(sizes.values())

    assert measure_saved_bytes(88) - measure_saved_bytes(8) < 80 * 1.05 * 64 * 64 * 3


@pytest.mark.parametrize(
    ("name", "first_fine_tuned", "is_split"),
    [
        ("vgg11_bn", "features.15.weight", True),
        ("resnet18", "layer3.0.conv1.weight", True),
        ("test_efficientnet", "blocks.3.0.conv_pw.weight", True),
        ("test_convnext", "stages.2.downsample.0.weight", True),
        ("test_byobnet", "stages.2.0.conv1_kxk.conv.weight", True),
        ("hrnet_w18_small", "transition2.2.0.0.weight", False),
    ],
)
def test_backbone_splits_before_last_two_stages(name, first_fine_tuned, is_split):
    backbone = Backbone({"architecture": name, "mean": MEAN, "std": STD}, 64)
    tiles = make_tiles(2, 64)
    names = {parameter: name for name, parameter in backbone.network.named_parameters()}
    assert names[backbone.fine_tuned_parameters[0]] == first_fine_tuned
    images = ((tiles / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)
    early_maps = backbone.forward_early(tiles)
    assert early_maps.shape[-1] == (8 if is_split else 64)
    torch.testing.assert_close(
        backbone.forward_late(early_maps), backbone.network(images), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize(
    "name", ["test_vit", pytest.param("swin_tiny_patch4_window7_224", marks=pytest.mark.slow)]
)
def test_transformer_backbone_is_rejected(name):
    with pytest.raises(UsageError, match="takes a CNN"):
        Backbone({"architecture": name, "mean": MEAN, "std": STD}, 224)
