"""Models as deployed projects, for deployed.py and deployed_checks.py.

A model's folder holds its package, its inputs, the package's answers, the project, and its builds.
"""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import harness
import torch_npu_backend as npu
import zoo
from harness.export_route import Flattened
from torch_npu_backend._deploy.project import deploy
from torch_npu_backend._devices.toolchain import CORES

ROOT = Path(__file__).parents[2]
W4, TINY = "smollm2-w4", "tiny"
GENERATORS = (W4, TINY)
PROMPT, NEW_TOKENS, CACHE_LENGTH = [5, 17, 3, 40, 22], 8, 64


class TinyGenerator(nn.Module):
    """One layer of a language model, with a KV cache."""

    def __init__(self, words: int = 96, width: int = 64) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(words, width), nn.LayerNorm(width)
        self.project, self.head = nn.Linear(width, 3 * width), nn.Linear(width, words)
        self.cache = nn.Buffer(torch.zeros(2, 1, 2, CACHE_LENGTH, width // 2))

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        x = self.embedding(ids)
        parts = self.project(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        self.cache.index_copy_(3, positions, parts[1:])
        seen = torch.arange(CACHE_LENGTH) <= positions[:, None]
        keys, values = self.cache
        mixed = nn.functional.scaled_dot_product_attention(parts[0], keys, values, seen)
        return self.head(x + 4 * mixed.transpose(1, 2).flatten(2))


def generator_example() -> dict[str, Any]:
    tokens = torch.export.Dim("tokens", max=CACHE_LENGTH - 1)
    args = torch.tensor([PROMPT]), torch.arange(len(PROMPT))
    return {"args": args, "dynamic_shapes": [{1: tokens}, {0: tokens}]}


def greedy(model: Any) -> list[int]:
    """What examples/generate.cpp does."""
    tokens, seen = list(PROMPT), 0
    for _ in range(NEW_TOKENS):
        logits = model(torch.tensor([tokens[seen:]]), torch.arange(seen, len(tokens)))
        seen = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(PROMPT) :]


def _model(name: str) -> tuple[Any, dict[str, Any]]:
    if name == TINY:
        torch.manual_seed(0)
        return npu.quantize(TinyGenerator().eval(), scheme="w4"), generator_example()
    if name != W4:
        flattened = Flattened(zoo.load(name)).eval()
        return flattened, {"args": tuple(flattened.feeds.values())}
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model: Any = npu.quantize(zoo.pretrained("AutoModelForCausalLM", zoo.SMOLLM2), scheme="w4")
    model.generation_config.update(cache_implementation="static", use_cache=True)
    cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=CACHE_LENGTH)
    return _ByPosition(cached), generator_example()


class _ByPosition(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> Any:
        return self.inner(input_ids=ids, cache_position=positions)


def save(tensors: Sequence[torch.Tensor], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for at, tensor in enumerate(tensors):
        np.save(folder / f"{at}.npy", tensor.numpy())


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.npy"), key=lambda path: int(path.stem))


def tensors_in(folder: Path) -> list[torch.Tensor]:
    return [torch.from_numpy(np.load(path)) for path in files_in(folder)]


def folder_of(name: str, root: Path) -> Path:
    return root.resolve() / "".join(c if c.isalnum() else "-" for c in name)


@torch.no_grad()
def export(name: str, root: Path) -> Path:
    """Returns the model's folder. What an earlier run exported there is kept."""
    folder = folder_of(name, root)
    if not (folder / "answers").exists():
        harness.progress(f"{name}: exporting")
        model, example = _model(name)
        path = npu.export(model, path=folder / "model.npu", options={"device": "host"}, **example)
        loaded = npu.load(path)
        save(example["args"], folder / "inputs")
        if name in GENERATORS:
            (folder / "tokens").write_text(" ".join(map(str, greedy(loaded))))
            loaded.reset_state()
        save(harness.tensors(loaded(*example["args"])), folder / "answers")
    return folder


def run(*command: object, **settings: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    if done.returncode:
        shown = " ".join(map(str, command))
        raise harness.MeasurementError(f"{shown} failed:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout


def own_cpu_only() -> str:
    """The CMake option that saves building kernels which this CPU wouldn't choose."""
    has = torch.cpu.get_capabilities().get
    needs = {"amx": "amx_bf16", "avx512bf16": "avx512_bf16", "avx512vnni": "avx512_vnni"}
    needs |= {"avx512": "avx512_bw", "avxvnni": "avx_vnni", "avx2": "avx2"}
    return f"-DNPU_CPU_BUILDS={next((kind for kind in needs if has(needs[kind])), 'baseline')}"


def build(folder: Path, name: str, options: Sequence[str], *more_targets: str) -> Path:
    """Builds the library and npu_run in `model/` of the folder that it returns, and there the
    programs of native/CMakeLists.txt that are named."""
    harness.progress(f"{folder.name}: building in {name}")
    deploy(folder / "model.npu", folder / "project")
    source, built = ROOT / "scripts/harness/native", folder / name
    run("cmake", "-S", source, "-B", built, f"-DMODEL={folder / 'project'}", *options)
    targets = "npu_model.run", *(["generate"] * (folder / "tokens").exists()), *more_targets
    run("cmake", "--build", built, "--parallel", CORES, "--target", *targets)
    return built


def error_of(folder: Path, built: Path, *emulator: str) -> float:
    """How far the deployed model's answers are from its package's. Other tokens are an error."""
    command = built / "model/npu_run", *files_in(folder / "inputs"), "-o", built / "out"
    shutil.rmtree(built / "out", ignore_errors=True)
    run(*emulator, *command, env={})
    if (folder / "tokens").exists():
        program, weights = built / "examples/generate", folder / "project/model.weights"
        tokens = run(*emulator, program, weights, NEW_TOKENS, *PROMPT, env={}).split()
        if tokens != (wanted := (folder / "tokens").read_text().split()):
            raise harness.MeasurementError(f"{built} generates {tokens}, and not {wanted}")
    return harness.compare(tensors_in(built / "out"), tensors_in(folder / "answers"))[0]
