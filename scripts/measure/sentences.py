"""Embed 200 sentences of mixed lengths with sentence-transformers, and compare with eager.

pip install sentence-transformers
python -m scripts.measure.sentences --device hexagon
"""

import re

import torch

import harness
import torch_npu_backend as npu
import zoo
from zoo import samples

COUNT = 200


def sentences() -> list[str]:
    found = (s for text in samples.paragraphs("evaluation") for s in re.split(r"(?<=\.) ", text))
    return list(found)[:COUNT]


def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--layers", type=int, help="keep only so many, for a slow emulator")
    arguments = parser.parse_args()
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(zoo.MINILM, device="cpu"), sentences()
    encoder = model[0].auto_model.encoder
    encoder.layer = encoder.layer[: arguments.layers]
    settings = {"batch_size": arguments.batch_size, "convert_to_tensor": True}
    want = model.encode(texts, **settings)
    model.compile(backend="npu", options=harness.backend_options(arguments))
    got = model.encode(texts, **settings)
    lengths = [len(ids) for ids in model.tokenizer(texts)["input_ids"]]
    print(npu.report())
    print(f"\n{len(texts)} sentences of {min(lengths)} to {max(lengths)} tokens")
    print(f"Least cosine with eager's embedding: {torch.cosine_similarity(got, want).min():.6f}")


if __name__ == "__main__":
    harness.run_script(main)
