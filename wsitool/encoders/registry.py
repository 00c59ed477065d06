"""The registry of named encoders, with the source, input and license of each."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from wsitool.recipes import Interpolation, Pooling


class PreprocessingConfig(NamedTuple):
    """The resizing, center crop and normalization from a tile to an encoder's input."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: Interpolation = "bilinear"
    resize: int = 224
    crop: int = 224


@dataclass(frozen=True)
class EncoderSpec:
    name: str
    hub_id: str | None
    license: str | None = None
    features: int | None = None  # the length of a tile's feature vector
    pooling: Pooling = "model"
    preprocessing: PreprocessingConfig | None = None  # None: read from the model's configuration
    # The tile width, in pixels at 0.5 mpp, that the encoder is meant for. None: the preset's.
    tile_size: int | None = None
    # The precision of `--precision auto` on CUDA. None: the device's default.
    gpu_precision: Literal["fp32", "bf16", "fp16"] | None = None
    gated: bool = False
    architecture: str | None = None  # the timm architecture, or the transformers model type
    # timm model arguments that override config.json. A class is given as the string "module:name".
    arguments: dict[str, Any] = field(default_factory=dict)
    needs_config: bool = True  # False if `architecture` and `arguments` suffice to build it
    weights_file: str | None = None  # set if timm cannot build the model from its repository


IMAGENET = PreprocessingConfig()
IMAGENET_BICUBIC = PreprocessingConfig(interpolation="bicubic")
OPTIMUS = PreprocessingConfig((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
UNIT_RANGE = PreprocessingConfig((0.5,) * 3, (0.5,) * 3)  # maps pixels to [-1, 1]
GLU = {"mlp_layer": "timm.layers:SwiGLUPacked", "act_layer": "torch.nn:SiLU"}
OPTIMUS_ARGUMENTS = {"init_values": 1e-5, "dynamic_img_size": False, "img_size": 224}
GIGAPATH = PreprocessingConfig(interpolation="bicubic", resize=256)
GIANT_WITH_REGISTERS = "vit_giant_patch14_reg4_dinov2"

# fmt: off
ENCODER_SPECS = {spec.name: spec for spec in (
    EncoderSpec(
        "ctranspath", "1aurent/swin_tiny_patch4_window7_224.CTransPath", "GPL-3.0, non-commercial",
        768, "model", IMAGENET, gpu_precision="fp32",
        architecture="swin_tiny_patch4_window7_224", needs_config=False,
        arguments={"embed_layer": "wsitool.encoders.ctranspath:ConvStem"},
    ),
    EncoderSpec(
        "phikon", "owkin/phikon", "non-commercial", 768, "cls", IMAGENET, 224, "fp32",
        architecture="vit",
    ),
    EncoderSpec(
        "phikon-v2", "owkin/phikon-v2", "non-commercial", 1024, "cls", IMAGENET, 224, "fp32",
        architecture="dinov2",
    ),
    EncoderSpec(
        "uni", "MahmoodLab/UNI", "CC BY-NC-ND", 1024, "cls", IMAGENET, 256, "fp16", gated=True,
        architecture="vit_large_patch16_224", needs_config=False,
        arguments={"init_values": 1e-5, "dynamic_img_size": True},
    ),
    EncoderSpec(
        "uni2-h", "MahmoodLab/UNI2-h", "CC BY-NC-ND", 1536, "cls", IMAGENET, 256, "bf16",
        gated=True, architecture="vit_giant_patch14_224", needs_config=False,
        arguments=GLU | {
            "img_size": 224, "patch_size": 14, "depth": 24, "num_heads": 24, "embed_dim": 1536,
            "mlp_ratio": 2.66667 * 2, "init_values": 1e-5, "no_embed_class": True,
            "reg_tokens": 8, "dynamic_img_size": True,
        },
    ),
    EncoderSpec(
        "virchow", "paige-ai/Virchow", "Apache-2.0", 2560, "cls+mean", IMAGENET_BICUBIC, 224,
        "fp16", gated=True, architecture="vit_huge_patch14_224", arguments=GLU,
    ),
    EncoderSpec(
        "virchow2", "paige-ai/Virchow2", "CC BY-NC-ND", 2560, "cls+mean", IMAGENET_BICUBIC, 224,
        "fp16", gated=True, architecture="vit_huge_patch14_224", arguments=GLU,
    ),
    EncoderSpec(
        "h-optimus-0", "bioptimus/H-optimus-0", "Apache-2.0", 1536, "cls", OPTIMUS, 224, "fp16",
        gated=True, architecture=GIANT_WITH_REGISTERS, needs_config=False,
        arguments=OPTIMUS_ARGUMENTS,
    ),
    EncoderSpec(
        "h-optimus-1", "bioptimus/H-optimus-1", "CC BY-NC-ND", 1536, "cls", OPTIMUS, 224, "fp16",
        gated=True, architecture=GIANT_WITH_REGISTERS, needs_config=False,
        arguments=OPTIMUS_ARGUMENTS,
    ),
    EncoderSpec(
        "h0-mini", "bioptimus/H0-mini", "CC BY-NC-ND", 768, "cls",
        OPTIMUS._replace(interpolation="bicubic"), 224, "fp16", gated=True,
        architecture="vit_base_patch14_reg4_dinov2", arguments=GLU | {"img_size": 224},
    ),
    EncoderSpec(
        "gigapath", "prov-gigapath/prov-gigapath", "Apache-2.0 with conditions", 1536, "cls",
        GIGAPATH, 256, "fp16", gated=True, architecture="vit_giant_patch14_dinov2",
    ),
    EncoderSpec(
        "gigapath-flash", "prov-gigapath/prov-gigapath-flash", "Apache-2.0", 384, "cls", GIGAPATH,
        256, "fp16", gated=True, architecture="vit_small_patch16_224", needs_config=False,
        arguments=GLU | {"mlp_ratio": 2048 / 384, "init_values": 1e-5},
        weights_file="pytorch_model.bin",
    ),
    # Its authors recommend tiles of 512 pixels at 40×.
    EncoderSpec(
        "gpfm", "majiabo/GPFM", "MIT or CC BY-NC-ND (sources differ)", 1024, "cls",
        IMAGENET_BICUBIC, 256, "fp16", architecture="vit_large_patch14_dinov2", needs_config=False,
        arguments={"img_size": 224}, weights_file="GPFM.pth",
    ),
    EncoderSpec(
        "midnight", "kaiko-ai/midnight", "MIT", 3072, "cls+mean", UNIT_RANGE, 224, "fp16",
        architecture="dinov2",
    ),
    EncoderSpec(
        "openmidnight", "SophontAI/OpenMidnight", "Apache-2.0", 1536, "cls", IMAGENET, 224, "fp16",
        gated=True, architecture=GIANT_WITH_REGISTERS, needs_config=False,
        arguments={"img_size": 224}, weights_file="teacher_checkpoint_load.pt",
    ),
    EncoderSpec(
        "resnet50-clam", "timm/resnet50.tv_in1k", "ImageNet weights", 1024, "stage3-mean",
        IMAGENET, 256, "fp32", architecture="resnet50", needs_config=False,
    ),
)}
# fmt: on
