"""Architectures from `transformers` beyond the zoo, small and random, compared with eager."""

from collections.abc import Callable
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo

Config = dict[str, Any]

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER = LAYERS | {"intermediate_size": 48}
TEXT = ENCODER | {"vocab_size": 100, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False}
PATCHES = ENCODER | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 100, "d_model": 32, "use_cache": False, "pad_token_id": 0} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
T5 = {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "use_cache": False}
SPEECH = ENCODER | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
SPEECH |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}


def text() -> zoo.Inputs:
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    return {"input_ids": torch.randint(3, 100, (2, 12)), "attention_mask": mask}


def text_pair() -> zoo.Inputs:
    return text() | {"decoder_input_ids": torch.randint(3, 100, (2, 7))}


def pixels() -> zoo.Inputs:
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def samples() -> zoo.Inputs:
    return {"input_values": torch.randn(2, 400)}


def spectrogram() -> zoo.Inputs:
    return {"input_values": torch.randn(2, 40, 32)}


ARCHITECTURES: dict[str, tuple[Config, Callable[[], zoo.Inputs]]] = {
    "albert": (TEXT | {"embedding_size": 16}, text),
    "roberta": (TEXT, text),
    "electra": (TEXT | {"embedding_size": 16}, text),
    "deberta-v2": (TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, text),
    "mpnet": (TEXT, text),
    "modernbert": (TEXT | {"local_attention": 8}, text),
    "gpt_neox": (TEXT | {"use_cache": False}, text),
    "opt": (TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32, "use_cache": False}, text),
    "bloom": (LAYERS | {"vocab_size": 100, "use_cache": False}, text),
    "mistral": (DECODER | {"sliding_window": 6}, text),
    "qwen3": (DECODER | {"head_dim": 8}, text),
    "gemma2": (DECODER | {"head_dim": 8}, text),
    "phi3": (DECODER, text),
    "t5": (T5, text_pair),
    "bart": (SEQ2SEQ, text_pair),
    "marian": (SEQ2SEQ | {"decoder_start_token_id": 0}, text_pair),
    "vit": (PATCHES, pixels),
    "clip_vision_model": (PATCHES, pixels),
    "swin": (
        {
            "image_size": 32,
            "embed_dim": 12,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "window_size": 4,
        },
        pixels,
    ),
    "convnext": (STAGES, pixels),
    "mobilenet_v2": ({"depth_multiplier": 0.35, "initializer_range": 0.3}, pixels),
    "segformer": (STAGES | {"num_attention_heads": [1, 2, 2, 4]}, pixels),
    "regnet": (STAGES | {"embedding_size": 8, "groups_width": 4}, pixels),
    "wav2vec2": (SPEECH, samples),
    "hubert": (SPEECH, samples),
    "audio-spectrogram-transformer": (
        ENCODER | {"max_length": 40, "num_mel_bins": 32},
        spectrogram,
    ),
}

COLUMNS = {
    "model": ("architecture", ""),
    **{key: (key, "d") for key in ("graphs", "regions", "aicore", "aicpu", "cpu")},
    "error": ("error", ".1e"),
}


@torch.no_grad()
def measure(name: str, options: harness.Options) -> harness.Row:
    transformers, (config, inputs) = zoo.hugging_face(), ARCHITECTURES[name]
    torch.compiler.reset()
    torch.manual_seed(0)
    module = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **config))
    model = zoo.Model(name, module.eval(), kwargs=inputs())
    error, _ = harness.compare(
        harness.first_call(model, "npu", options)[1], harness.eager_result(model)
    )
    report = npu.report()
    for fallback in report.fallbacks:
        harness.progress(f"{name}: {fallback}")
    return {
        "model": name,
        "graphs": report.graphs,
        "regions": report.regions,
        **report.ops,
        "error": error,
    }


def main() -> int:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ARCHITECTURES))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ARCHITECTURES):
        parser.error(f"unknown architectures: {', '.join(sorted(unknown))}")
    options = harness.backend_options(arguments)
    rows = [measure(name, options) for name in arguments.names or ARCHITECTURES]
    if arguments.json:
        harness.print_json(architectures=rows)
    else:
        harness.print_table(rows, COLUMNS)
    return int(any(row["cpu"] or row["error"] > arguments.tolerance for row in rows))


if __name__ == "__main__":
    harness.run_script(main)
