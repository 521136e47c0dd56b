"""The models that the scripts measure: seven pretrained ones, or a user's own."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEC_FORMS = "path/to/file.py:function or package.module:function"

TEXT = (
    "The harbour was quiet when the first ferry came in, and the baker on the corner had already "
    "sold half of her bread. A few passengers stopped to read the timetable, while the others "
    "climbed the steep road to the station. By noon the wind had turned to the west, bringing low "
    "clouds and a thin, steady rain. The fishermen pulled their boats up the beach, mended their "
    "nets under the old market roof, and argued about the price of fuel. Nobody could remember a "
    "wetter spring, although the schoolteacher, who kept careful records of such things, insisted "
    "that there had been three in the last twenty years."
)

Inputs = dict[str, Any]


class ModelError(Exception):
    """A name or a spec does not lead to a model."""


@dataclass(frozen=True)
class Model:
    name: str
    module: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Inputs = field(default_factory=dict)
    real_tokens: torch.Tensor | None = None  # if set, results count at these positions alone

    def run(self, function: Callable[..., Any]) -> Any:
        """Call `function`, the module or a compiled form of it, on this model's inputs."""
        return function(*self.args, **self.kwargs)

    def meaningful(self, result: Any) -> Any:
        if (real := self.real_tokens) is None:
            return result
        tensors = filter(torch.is_tensor, tree_leaves(result))
        return [tensor[real] for tensor in tensors if tensor.shape[:2] == real.shape]


def hugging_face() -> ModuleType:
    # Imported late: it takes seconds, and a user's own model may not need it.
    try:
        import transformers
    except ImportError as error:
        raise ModelError('the zoo needs transformers: pip install ".[zoo]"') from error
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def pretrained(auto_class: str, repo: str) -> Any:
    return getattr(hugging_face(), auto_class).from_pretrained(repo, dtype=torch.float32).eval()


def padded_text(repo: str, tokens: int) -> Inputs:
    """Text in the first three quarters and padding in the last, so that the mask matters."""
    tokenizer = hugging_face().AutoTokenizer.from_pretrained(repo, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = tokenizer([TEXT], truncation=True, max_length=tokens * 3 // 4)
    return dict(tokenizer.pad(text, padding="max_length", max_length=tokens, return_tensors="pt"))


def image(size: int = 224) -> torch.Tensor:
    """Noise with a photograph's 1/f spectrum and correlated colours, normalised as for ImageNet."""
    noise = torch.randn(4, size, size, generator=torch.Generator().manual_seed(0))
    frequency = torch.hypot(torch.fft.fftfreq(size)[:, None], torch.fft.rfftfreq(size))
    planes = torch.fft.irfft2(torch.fft.rfft2(noise) / frequency.clamp(min=1 / size))
    rgb = planes[:1] + 0.4 * planes[1:]
    rgb = (0.45 + 0.22 * (rgb - rgb.mean()) / rgb.std()).clamp(0, 1)
    return normalised(rgb[None])


def normalised(images: torch.Tensor) -> torch.Tensor:
    """[batch, 3, height, width] from 0 to 1, by ImageNet's mean and deviation."""
    mean = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    return (images - mean) / std


def audio(rate: int, seconds: int) -> torch.Tensor:
    """A voice-like signal: harmonics of a wandering pitch, in syllables, over faint noise."""
    time = torch.arange(rate * seconds, dtype=torch.float64) / rate
    pitch = 140 + 30 * torch.sin(4.1 * time) + 15 * torch.sin(1.3 * time)
    phase = 2 * torch.pi * pitch.cumsum(0) / rate
    voice = sum(torch.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    syllables = (torch.sin(23 * time) + torch.sin(2.9 * time)).clamp(0, 1)
    noise = torch.randn(len(time), generator=torch.Generator().manual_seed(0))
    return (0.1 * syllables * voice + 0.003 * noise).float()


def text_encoder(repo: str, tokens: int) -> tuple[Any, Inputs]:
    return pretrained("AutoModel", repo), padded_text(repo, tokens)


def language_model(repo: str, tokens: int) -> tuple[Any, Inputs]:
    inputs = padded_text(repo, tokens) | {"use_cache": False}
    return pretrained("AutoModelForCausalLM", repo), inputs


def vision_model(auto_class: str, repo: str) -> tuple[Any, Inputs]:
    return pretrained(auto_class, repo), {"pixel_values": image()}


def speech_encoder(repo: str) -> tuple[Any, Inputs]:
    extractor = hugging_face().AutoFeatureExtractor.from_pretrained(repo)
    rate = extractor.sampling_rate
    sound = audio(rate, extractor.chunk_length).numpy()
    features = extractor(sound, sampling_rate=rate, return_tensors="pt").input_features
    return pretrained("AutoModel", repo).encoder, {"input_features": features}


ZOO: dict[str, Callable[[], tuple[Any, Inputs]]] = {
    "minilm": partial(text_encoder, MINILM, 32),
    "bert": partial(text_encoder, "google-bert/bert-base-uncased", 128),
    "distilgpt2": partial(language_model, "distilbert/distilgpt2", 64),
    "smollm2": partial(language_model, SMOLLM2, 16),
    "resnet50": partial(vision_model, "AutoModelForImageClassification", "microsoft/resnet-50"),
    "dinov2": partial(vision_model, "AutoModel", "facebook/dinov2-small"),
    "whisper": partial(speech_encoder, "openai/whisper-tiny"),
}


def resolve(spec: str) -> str:
    """The canonical form of a name or a spec. Loads nothing, so a typing error shows at once."""
    if ":" in spec:
        source, _, function = (part.strip() for part in spec.rpartition(":"))
        is_file = source.endswith(".py")
        is_module = all(part.isidentifier() for part in source.split("."))
        if not function.isidentifier() or not (is_file or is_module):
            raise ModelError(f"{spec!r} is not of the form {SPEC_FORMS}")
        if is_file and not Path(source).expanduser().is_file():
            raise ModelError(f"there is no file {source!r}")
        return f"{source}:{function}"
    name = "".join(spec.lower().split()).replace("-", "")
    if name not in ZOO:
        hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, ZOO, n=1))
        raise ModelError(
            f"unknown model {spec!r}.{hint} Choose from {', '.join(ZOO)}, "
            f"or give your own as {SPEC_FORMS}"
        )
    return name


def pad_on_the_left(model: Model) -> Model:
    """A text model on a batch of two, whose first quarter and first half are padding."""
    if (mask := model.kwargs.get("attention_mask")) is None:
        raise ModelError(f"{model.name} takes no attention_mask, so it can't be padded")
    tokens = mask.shape[1]
    kwargs = {
        name: torch.cat([value.roll(tokens // 4, 1), value.roll(tokens // 2, 1)])
        for name, value in model.kwargs.items()
        if torch.is_tensor(value)
    }
    kwargs["attention_mask"][1, : tokens // 2] = 0
    return replace(model, kwargs=model.kwargs | kwargs, real_tokens=kwargs["attention_mask"].bool())


def batched(model: Model, copies: int) -> Model:
    """With each input repeated along its first axis."""
    if copies == 1:
        return model
    inputs = model.args, model.kwargs
    args, kwargs = tree_map_only(torch.Tensor, lambda x: torch.cat([x] * copies), inputs)
    return replace(model, args=args, kwargs=kwargs)


def load(spec: str, left_padded: bool = False) -> Model:
    """A zoo model by name, or the one that a function returns as (model, args[, kwargs])."""
    if left_padded:
        return pad_on_the_left(load(spec))
    name = resolve(spec)
    if name in ZOO:
        module, kwargs = ZOO[name]()
        return Model(name, module, kwargs=kwargs)
    source, _, function = name.rpartition(":")
    # What the user's code prints must not end up in a script's JSON.
    with contextlib.redirect_stdout(sys.stderr):
        imported = import_file(source) if source.endswith(".py") else import_module(source)
        factory = getattr(imported, function, None)
        if not callable(factory):
            raise ModelError(f"{source} has no function {function!r}")
        return as_model(name, factory())


def import_file(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    sys.path.append(str(path.parent))  # for the file's own imports of its neighbours
    # The prefix keeps a file called zoo.py or torch.py from replacing that module.
    spec = importlib.util.spec_from_file_location(f"user_{path.stem.replace('.', '_')}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # Dynamo and dataclasses look modules up by name
    spec.loader.exec_module(module)
    return module


def import_module(source: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))  # a script's path holds its own folder, not the current one
    try:
        return importlib.import_module("zoo.others" if source == "others" else source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise ModelError(f"there is no module {source!r}") from error


def as_model(name: str, returned: object) -> Model:
    expected = f"{name} must return (model, args) or (model, args, kwargs)"
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
        raise ModelError(f"{expected}, not this {type(returned).__name__}")
    module, args = returned[:2]
    kwargs = returned[2] if len(returned) == 3 else {}
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not callable(module):
        raise ModelError(f"{expected}: model must be callable, not {type(module).__name__}")
    if not isinstance(args, tuple | list):
        raise ModelError(f"{expected}: args must be a tuple, not {type(args).__name__}")
    if not isinstance(kwargs, Mapping):
        raise ModelError(f"{expected}: kwargs must be a dict, not {type(kwargs).__name__}")
    if isinstance(module, torch.nn.Module):
        module.eval()  # with dropout on, no two runs could be compared
    return Model(name, module, tuple(args), dict(kwargs))
