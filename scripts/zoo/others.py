"""Work outside the zoo, with random weights.

`python scripts/benchmark.py others` runs all of ARCHITECTURES, and `others:convnext` runs one.
"""

from typing import Any

import torch
from torch import nn

import zoo

Made = tuple[nn.Module, tuple[Any, ...], zoo.Inputs]


def _built(architecture: str, inputs: zoo.Inputs, **config: Any) -> Made:
    transformers = zoo.hugging_face()
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(architecture, **config)
    )
    # Without real statistics, activations shrink from layer to layer into slow subnormals.
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.reset_parameters()
        norm.momentum = None
    with torch.no_grad():
        model.train()(**inputs)
    return model.eval(), (), inputs


def _vision(architecture: str, **config: Any) -> Made:
    return _built(architecture, {"pixel_values": zoo.image()}, **config)


def mobilenet_v1() -> Made:
    return _vision("mobilenet_v1")


def mobilenet_v2() -> Made:
    return _vision("mobilenet_v2")


def efficientnet() -> Made:
    """B0."""
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    made = _vision("efficientnet", image_size=224, **sizes)
    made[0].pooler = nn.AdaptiveAvgPool2d(1)  # OpenVINO refuses its window, which overhangs
    return made


def convnext() -> Made:
    """Tiny."""
    return _vision("convnext", layer_scale_init_value=0.1)


def swin() -> Made:
    """Tiny."""
    return _vision("swin")


def regnet() -> Made:
    """Y-1.6GF: grouped convolutions, 24 channels to a group, and squeeze-and-excite."""
    sizes = {"hidden_sizes": [48, 120, 336, 888], "depths": [2, 6, 17, 2], "groups_width": 24}
    return _vision("regnet", **sizes)


def wav2vec2() -> Made:
    """Base, on three seconds of speech."""
    sound = zoo.audio(16_000, 3)[None]
    return _built("wav2vec2", {"input_values": sound / sound.std()})


def _tokens(count: int) -> zoo.Inputs:
    """The last quarter is padding."""
    places = torch.arange(count)[None]
    return {"input_ids": places + 5, "attention_mask": (places < count * 3 // 4).long()}


def t5_encoder() -> Made:
    """Small, on 128 tokens."""
    transformers = zoo.hugging_face()
    torch.manual_seed(0)
    return transformers.T5EncoderModel(transformers.T5Config()).eval(), (), _tokens(128)


def deberta() -> Made:
    """V3-xsmall with a smaller vocabulary, on 128 tokens."""
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    attention = {
        "relative_attention": True,
        "position_buckets": 256,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "position_biased_input": False,
    }
    return _built(
        "deberta-v2", _tokens(128), num_hidden_layers=12, vocab_size=8000, **sizes, **attention
    )


def albert() -> Made:
    """Base, on 64 tokens."""
    sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
    return _built("albert", {"input_ids": torch.arange(64)[None] + 5}, **sizes)


ARCHITECTURES = (
    *(mobilenet_v1, mobilenet_v2, efficientnet, convnext, regnet),
    *(swin, wav2vec2, t5_encoder, deberta, albert),
)


def small_blocks() -> Made:
    """So little work that the cost of a call is what counts."""
    torch.manual_seed(0)
    blocks = [(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(8)]
    return nn.Sequential(*(layer for block in blocks for layer in block)), (torch.randn(1, 64),), {}


def large_matmul() -> Made:
    torch.manual_seed(0)
    return nn.Linear(2048, 2048), (torch.randn(1024, 2048),), {}
