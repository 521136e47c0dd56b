"""Small copies of widely used architectures from `transformers` and `diffusers`.

Their weights are random, and nothing is downloaded.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import zoo

Config = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    field: str  # text, vision, audio or diffusion
    config: Config
    inputs: Callable[[], zoo.Inputs]
    model_class: str = "AutoModel"


def text() -> zoo.Inputs:
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    return {"input_ids": torch.randint(3, 100, (2, 12)), "attention_mask": mask}


def text_pair() -> zoo.Inputs:
    return text() | {"decoder_input_ids": torch.randint(3, 100, (2, 7))}


def floats(**shapes: tuple[int, ...]) -> Callable[[], zoo.Inputs]:
    return lambda: {name: torch.randn(shape) for name, shape in shapes.items()}


def pixels(size: int = 32, batch: int = 2) -> Callable[[], zoo.Inputs]:
    return floats(pixel_values=(batch, 3, size, size))


def padded_pixels() -> zoo.Inputs:
    mask = torch.ones(2, 96, 96, dtype=torch.long)
    mask[1, :, 64:] = 0
    return pixels(96)() | {"pixel_mask": mask}


def captioned() -> zoo.Inputs:
    return text() | pixels()()


def prompted() -> zoo.Inputs:
    return pixels(batch=1)() | {"input_points": torch.rand(1, 1, 2, 2) * 32}


def transcribed(**shapes: tuple[int, ...]) -> Callable[[], zoo.Inputs]:
    return lambda: floats(**shapes)() | {"decoder_input_ids": torch.randint(3, 100, (2, 7))}


def noisy(**shapes: tuple[int, ...]) -> Callable[[], zoo.Inputs]:
    return lambda: floats(**shapes)() | {"timestep": torch.tensor([981, 21])}


def labelled() -> zoo.Inputs:
    return noisy(hidden_states=(2, 4, 8, 8))() | {"class_labels": torch.tensor([3, 7])}


def packed() -> zoo.Inputs:
    grid = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
    given = floats(hidden_states=(2, 16, 4), **CONDITIONS)()
    return given | {"timestep": torch.rand(2), "img_ids": grid, "txt_ids": torch.zeros(6, 3)}


def sides(**values: int) -> Config:
    return {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in values.items()}


LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = LAYERS | {"intermediate_size": 48}
TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = ENCODER | TOKENS
UNCACHED = TOKENS | {"use_cache": False}
DECODER = ENCODER | UNCACHED | {"num_key_value_heads": 2}
BLOCKS = {"d_model": 32} | sides(layers=2, attention_heads=4, ffn_dim=48)
SEQ2SEQ = BLOCKS | UNCACHED | {"decoder_start_token_id": 1}
T5 = UNCACHED | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}

PATCHES = ENCODER | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
RESNET = STAGES | {"embedding_size": 8}
WINDOWS = {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
DETR = BLOCKS | {
    "backbone_config": RESNET | {"model_type": "resnet", "out_indices": [4]},
    "num_queries": 10,
}
RT_DETR = DETR | {
    "backbone_config": RESNET | {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4]},
    "encoder_layers": 1,
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [16, 24, 32],
    "decoder_in_channels": [32, 32, 32],
}
DEPTH = {
    "backbone_config": PATCHES
    | {"model_type": "dinov2", "num_hidden_layers": 4, "out_indices": [1, 2, 3, 4]}
    | {"reshape_hidden_states": False},
    "patch_size": 8,
    "reassemble_hidden_size": 32,
    "neck_hidden_sizes": [8, 16, 24, 32],
    "fusion_hidden_size": 16,
    "head_hidden_size": 8,
    "depth_estimation_type": "metric",  # the other ends in a ReLU, which gives only zeros here
}
SAM = {
    "vision_config": LAYERS
    | {"image_size": 32, "patch_size": 4, "window_size": 3, "global_attn_indexes": [1]}
    | {"output_channels": 32, "num_pos_feats": 16, "mlp_dim": 48},
    "prompt_encoder_config": {"hidden_size": 32, "image_size": 32, "patch_size": 4},
    "mask_decoder_config": LAYERS | {"mlp_dim": 48, "iou_head_hidden_dim": 32},
}

SAMPLES = floats(input_values=(2, 400))
WAVE = floats(input_values=(1, 1, 256))
SPEECH = ENCODER | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
SPEECH |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
ENCODEC = {"hidden_size": 16, "num_filters": 4, "upsampling_ratios": [4, 2], "codebook_size": 32}
DAC = {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "downsampling_ratios": [2, 4]}
HIFIGAN = {"model_in_dim": 16, "upsample_initial_channel": 32, "upsample_rates": [4, 4]}

UNET = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
HEADS = {"num_layers": 2, "num_attention_heads": 4, "attention_head_dim": 8, "in_channels": 4}
JOINT = HEADS | {"joint_attention_dim": 32, "pooled_projection_dim": 16}
CONDITIONS = {"encoder_hidden_states": (2, 6, 32), "pooled_projections": (2, 16)}


def unet(down: str, up: str, **more: Any) -> Config:
    blocks = {"down_block_types": ("DownBlock2D", down), "up_block_types": (up, "UpBlock2D")}
    return UNET | blocks | more


# The keys of those from `transformers` are its own names for them.
ARCHITECTURES = {
    "bert": Architecture("text", TEXT, text),
    "roberta": Architecture("text", TEXT, text),
    "deberta-v2": Architecture(
        "text", TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, text
    ),
    "mpnet": Architecture("text", TEXT, text),
    "modernbert": Architecture("text", TEXT | {"local_attention": 8}, text),
    "gpt2": Architecture("text", LAYERS | UNCACHED, text),
    "bloom": Architecture("text", LAYERS | UNCACHED, text),
    "llama": Architecture("text", DECODER, text),
    "qwen3": Architecture("text", DECODER | {"head_dim": 8}, text),
    "gemma2": Architecture("text", DECODER | {"head_dim": 8}, text),
    "mixtral": Architecture("text", DECODER | {"initializer_range": 0.1}, text),
    "mamba": Architecture("text", UNCACHED | {"hidden_size": 32, "num_hidden_layers": 2}, text),
    "t5": Architecture("text", T5, text_pair),
    "bart": Architecture("text", SEQ2SEQ, text_pair),
    "vit": Architecture("vision", PATCHES, pixels()),
    "dinov2": Architecture("vision", PATCHES, pixels(48)),
    "clip": Architecture("vision", {"text_config": TEXT, "vision_config": PATCHES}, captioned),
    "swin": Architecture("vision", WINDOWS | {"image_size": 32}, pixels()),
    "resnet": Architecture("vision", RESNET, pixels(64)),
    "convnext": Architecture("vision", STAGES | {"layer_scale_init_value": 0.1}, pixels()),
    "mobilenet_v2": Architecture("vision", {"depth_multiplier": 0.35}, pixels(64)),
    "segformer": Architecture(
        "vision",
        STAGES | {"num_attention_heads": [1, 2, 2, 4], "decoder_hidden_size": 16},
        pixels(64),
        "AutoModelForSemanticSegmentation",
    ),
    "detr": Architecture("vision", DETR, padded_pixels, "AutoModelForObjectDetection"),
    "rt_detr": Architecture("vision", RT_DETR, pixels(64), "AutoModelForObjectDetection"),
    "depth_anything": Architecture("vision", DEPTH, pixels(), "AutoModelForDepthEstimation"),
    "swin2sr": Architecture(
        "vision", WINDOWS | {"image_size": 16}, pixels(16, batch=1), "AutoModelForImageToImage"
    ),
    "sam": Architecture("vision", SAM, prompted),
    "whisper": Architecture(
        "audio",
        SEQ2SEQ | {"num_mel_bins": 16, "max_source_positions": 20},
        transcribed(input_features=(2, 16, 40)),
    ),
    "wav2vec2": Architecture("audio", SPEECH, SAMPLES),
    "wavlm": Architecture("audio", SPEECH, SAMPLES),
    "audio-spectrogram-transformer": Architecture(
        "audio", ENCODER | {"max_length": 40, "num_mel_bins": 32}, floats(input_values=(2, 40, 32))
    ),
    "encodec": Architecture("audio", ENCODEC | {"target_bandwidths": [60.0]}, WAVE),
    "dac": Architecture("audio", DAC | {"n_codebooks": 2, "codebook_size": 32}, WAVE),
    "speecht5_hifigan": Architecture(
        "audio",
        HIFIGAN | {"upsample_kernel_sizes": [8, 8]},
        floats(spectrogram=(1, 12, 16)),
        "SpeechT5HifiGan",
    ),
    "ddpm_unet": Architecture(
        "diffusion",
        unet("AttnDownBlock2D", "AttnUpBlock2D"),
        noisy(sample=(2, 3, 16, 16)),
        "UNet2DModel",
    ),
    "stable_diffusion_unet": Architecture(
        "diffusion",
        unet("CrossAttnDownBlock2D", "CrossAttnUpBlock2D", cross_attention_dim=32),
        noisy(sample=(2, 4, 16, 16), encoder_hidden_states=(2, 6, 32)),
        "UNet2DConditionModel",
    ),
    "stable_diffusion_vae": Architecture(
        "diffusion",
        UNET
        | {"down_block_types": ["DownEncoderBlock2D"] * 2}
        | {"up_block_types": ["UpDecoderBlock2D"] * 2},
        floats(sample=(1, 3, 16, 16)),
        "AutoencoderKL",
    ),
    "dit": Architecture("diffusion", HEADS | {"sample_size": 8}, labelled, "DiTTransformer2DModel"),
    "stable_diffusion_3": Architecture(
        "diffusion",
        JOINT | {"sample_size": 8, "caption_projection_dim": 32, "out_channels": 4},
        noisy(hidden_states=(2, 4, 8, 8), **CONDITIONS),
        "SD3Transformer2DModel",
    ),
    "flux": Architecture(
        "diffusion",
        JOINT | {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (2, 2, 4)},
        packed,
        "FluxTransformer2DModel",
    ),
}
# Near relatives of the above, which are measured only when they are named.
RELATIVES = {
    "albert": Architecture("text", TEXT | {"embedding_size": 16}, text),
    "electra": Architecture("text", TEXT | {"embedding_size": 16}, text),
    "gpt_neox": Architecture("text", TEXT | UNCACHED, text),
    "opt": Architecture("text", TEXT | UNCACHED | {"ffn_dim": 48, "word_embed_proj_dim": 32}, text),
    "mistral": Architecture("text", DECODER | {"sliding_window": 6}, text),
    "phi3": Architecture("text", DECODER, text),
    "marian": Architecture("text", SEQ2SEQ, text_pair),
    "clip_vision_model": Architecture("vision", PATCHES, pixels()),
    "regnet": Architecture("vision", RESNET | {"groups_width": 4}, pixels(64)),
    "hubert": Architecture("audio", SPEECH, SAMPLES),
}
KNOWN = ARCHITECTURES | RELATIVES


def build(name: str) -> zoo.Model:
    architecture = KNOWN[name]
    torch.manual_seed(0)
    module, inputs = _untrained(name, architecture).eval(), architecture.inputs()
    _give_usual_scales(module, inputs)
    return zoo.Model(name, module, kwargs=inputs)


def _untrained(name: str, architecture: Architecture) -> nn.Module:
    if architecture.field == "diffusion":
        try:
            diffusers = importlib.import_module("diffusers")
        except ImportError as error:
            raise zoo.ModelError(f"{name} needs diffusers: install the benchmark extra") from error
        return getattr(diffusers, architecture.model_class)(**architecture.config)
    transformers = zoo.hugging_face()
    maker = getattr(transformers, architecture.model_class)
    config = transformers.AutoConfig.for_model(name, **architecture.config)
    return getattr(maker, "from_config", maker)(config)


@torch.no_grad()
def _give_usual_scales(module: nn.Module, inputs: zoo.Inputs) -> None:
    """The libraries' initial weights suit wide layers. In these narrow ones they would shrink the
    values from layer to layer, and a fault in most layers would not show in the result."""
    layers = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)
    for layer in module.modules():
        if isinstance(layer, (*layers, nn.BatchNorm2d)):
            layer.reset_parameters()
    norms = (layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d))
    hooks = [norm.register_forward_pre_hook(_fit_scale) for norm in norms]
    module(**inputs)
    for hook in hooks:
        hook.remove()


def _fit_scale(norm: Any, inputs: tuple[torch.Tensor]) -> None:
    """True statistics would make a random network chaotic: rounding MobileNet's layers to float16
    would then move its result by a fifth, on any device."""
    power = inputs[0].square().mean()
    norm.running_var.uniform_(0.8, 1.2).mul_(power)
    norm.running_mean.normal_(std=0.1).mul_(power.sqrt())
