"""Real text and photographs, each split into a part for calibration and a part for evaluation."""

import importlib.util
import re
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

import harness
import zoo

TEXT_SOURCE = "prose of the Python language reference in pydoc_data (Python Software Foundation)"
PHOTO_SOURCE = "the sample photographs of scikit-image, credited in docs/quantization.md"

PHOTOS = {
    "calibration": ("coffee.png", "rocket.jpg", "camera.png", "brick.png", "ihc.png", "retina.jpg"),
    "evaluation": (
        *("astronaut.png", "chelsea.png", "motorcycle_left.png"),
        *("coins.png", "grass.png", "clock_motion.png"),
    ),
}


def prose(blocks: Iterable[str]) -> list[str]:
    """The distinct long paragraphs among `blocks`, without their line breaks."""
    joined = (" ".join(block.split()) for block in blocks if re.match(r"[A-Z][a-z]+ ", block))
    return [text for text in dict.fromkeys(joined) if len(text) > 200]


def paragraphs(part: str) -> list[str]:
    """Topics repeat one another, so the split is by paragraph, after repeats are dropped."""
    distinct = prose(block for name in sorted(topics) for block in topics[name].split("\n\n"))
    half = len(distinct) // 2
    return distinct[:half] if part == "calibration" else distinct[half:]


def photographs(part: str, size: int = 224) -> list[torch.Tensor]:
    """Three crops of each, as batches of one: the centre, and two corners at closer range."""
    from PIL import Image, ImageOps

    spec = importlib.util.find_spec("skimage")
    if spec is None or spec.origin is None:
        raise harness.MeasurementError("the photographs need: pip install --no-deps scikit-image")
    crops = []
    for name in PHOTOS[part]:
        with Image.open(Path(spec.origin).parent / "data" / name) as file:
            photo = file.convert("RGB")
        width, height = photo.size
        side = min(photo.size) * 3 // 4
        corners = (0, 0, side, side), (width - side, height - side, width, height)
        crops += [ImageOps.fit(view, (size, size)) for view in (photo, *map(photo.crop, corners))]
    pixels = torch.from_numpy(np.stack(list(map(np.asarray, crops)))) / 255
    return list(zoo.normalised(pixels.permute(0, 3, 1, 2)).contiguous().split(1))
