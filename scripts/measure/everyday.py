"""Small everyday inference programs, each checked against eager and timed beside it."""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import harness
import zoo

COLUMNS = {
    "model": ("program", ""),
    "eager_ms": ("eager\nms", ".2f"),
    "npu_ms": ("npu\nms", ".2f"),
    "speedup": ("npu vs\neager", ".2f"),
    "error": ("error", ".0e"),
}

Program = tuple[nn.Module, tuple[Any, ...]]
PROGRAMS: dict[str, Callable[[], Program]] = {}


def program(make: Callable[[], Program]) -> Callable[[], Program]:
    PROGRAMS[make.__name__] = make
    return make


class Layers(nn.Module):
    """A function, and the layers that it uses."""

    def __init__(self, function: Callable[..., Any], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args: Any) -> Any:
        return self.function(*self.layers, *args)


def perceptron(*widths: int) -> nn.Module:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())))[:-1]


def random_graph() -> tuple[Tensor, ...]:
    return torch.randn(10_000, 64), *torch.randint(10_000, (2, 100_000))


@program
def graph_convolution() -> Program:
    def run(first: Any, second: Any, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        degree = x.new_ones(len(x)).index_add(0, target, x.new_ones(len(target)))
        weight = (degree[source] * degree[target]).rsqrt()[:, None]
        for layer in (first, second):
            x = layer(x)
            x = x.index_add(0, target, x.index_select(0, source) * weight).relu()
        return x

    return Layers(run, nn.Linear(64, 64), nn.Linear(64, 64)), random_graph()


@program
def graph_attention() -> Program:
    """With its indices broadcast, as PyTorch Geometric writes it."""

    def run(project: Any, score: Any, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
        x = project(x)
        ends = score(x)
        scores = functional.leaky_relu(ends[source, 0] + ends[target, 1])
        zeros = x.new_zeros(len(x))
        largest = zeros.scatter_reduce(0, target, scores, "amax", include_self=False)
        powers = (scores - largest[target]).exp()
        shares = powers / zeros.scatter_add(0, target, powers)[target]
        messages = x[source] * shares[:, None]
        return torch.zeros_like(x).scatter_add(0, target[:, None].expand_as(messages), messages)

    return Layers(run, nn.Linear(64, 64), nn.Linear(64, 2)), random_graph()


@program
def recommender() -> Program:
    def run(tables: Any, bottom: Any, top: Any, x: Tensor, ids: Tensor, starts: Tensor) -> Tensor:
        bags = [table(own, starts) for table, own in zip(tables, ids, strict=True)]
        features = torch.stack([bottom(x), *bags], 1)
        pairs = (features @ features.mT).flatten(1)
        return top(torch.cat([features[:, 0], pairs], 1)).sigmoid()

    tables = nn.ModuleList(nn.EmbeddingBag(20_000, 64, mode="sum") for _ in range(8))
    starts = functional.pad(torch.randint(5120, (255,)).sort().values, (1, 0))
    model = Layers(run, tables, perceptron(13, 256, 64), perceptron(64 + 81, 256, 128, 1))
    return model, (torch.randn(256, 13), torch.randint(20_000, (8, 5120)), starts)


@program
def mlp() -> Program:
    return perceptron(784, 512, 256, 10), (torch.randn(64, 784),)


@program
def unet() -> Program:
    def block(inputs: int, outputs: int) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    def run(first: Any, second: Any, third: Any, up: Any, join: Any, last: Any, x: Tensor) -> Any:
        near = first(x)
        middle = second(functional.max_pool2d(near, 2))
        far = third(functional.max_pool2d(middle, 2))
        x = join(torch.cat([up(far), middle], 1))
        x = functional.interpolate(x, scale_factor=2, mode="bilinear")
        return last(torch.cat([x, near], 1))

    down = block(3, 32), block(32, 64), block(64, 128)
    up = nn.ConvTranspose2d(128, 64, 2, stride=2), block(128, 32), block(64, 32)
    return Layers(run, *down, *up), (torch.randn(1, 3, 128, 128),)


@program
def generator() -> Program:
    layers = [
        layer
        for width in (256, 128, 64)
        for layer in (nn.ConvTranspose2d(width, width // 2, 4, 2, 1), nn.ReLU())
    ]
    return nn.Sequential(*layers), (torch.randn(4, 256, 8, 8),)


@program
def style() -> Program:
    def block(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, padding_mode="reflect")
        return [convolution, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()]

    layers = *block(3, 32), *block(32, 64, 2), *block(64, 64), nn.Upsample(scale_factor=2)
    return nn.Sequential(*layers, *block(64, 32)), (torch.randn(1, 3, 128, 128),)


@program
def super_resolution() -> Program:
    body = nn.Conv2d(1, 64, 5, padding=2), nn.Tanh(), nn.Conv2d(64, 32, 3, padding=1), nn.Tanh()
    head = nn.Conv2d(32, 9, 3, padding=1), nn.PixelShuffle(3)
    return nn.Sequential(*body, *head), (torch.randn(1, 1, 128, 128),)


@program
def sampling() -> Program:
    """The tokens that nucleus sampling keeps."""

    def run(logits: Tensor) -> Any:
        shares, tokens = logits.softmax(-1).sort(descending=True)
        return shares.cumsum(-1), tokens[:, :5]

    return Layers(run), (4 * torch.randn(2, 50_000),)


@program
def lstm_cell() -> Program:
    def run(cell: Any, x: Tensor) -> Tensor:
        state, outputs = None, []
        for step in x:
            state = cell(step, state)
            outputs.append(state[0])
        return torch.stack(outputs)

    return Layers(run, nn.LSTMCell(128, 256)), (torch.randn(16, 8, 128),)


@program
def convolution_1d() -> Program:
    layers = [
        layer
        for pair in ((8, 64), (64, 128), (128, 128))
        for layer in (nn.Conv1d(*pair, 5, padding=2), nn.ReLU(), nn.MaxPool1d(2))
    ]
    head = nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(*layers, *head), (torch.randn(8, 8, 1024),)


@program
def nearest() -> Program:
    def run(queries: Tensor, points: Tensor) -> Any:
        return tuple(torch.cdist(queries, points).topk(10, largest=False))

    return Layers(run), (torch.randn(128, 64), torch.randn(20_000, 64))


@program
def preprocessing() -> Program:
    def run(pixels: Tensor) -> Tensor:
        images = pixels.permute(0, 3, 1, 2).float() / 255
        images = functional.interpolate(images, (256, 341), mode="bilinear")
        return zoo.normalised(images[:, :, 16:240, 58:282]).contiguous()

    return Layers(run), (torch.randint(256, (4, 480, 640, 3), dtype=torch.uint8),)


@program
def softmax() -> Program:
    return Layers(lambda x: (x / 0.7).softmax(-1)), (torch.randn(32, 50_000),)


@program
def logsumexp() -> Program:
    return Layers(lambda x: x.logsumexp(-1)), (torch.randn(32, 50_000),)


@program
def transformer() -> Program:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 2), (torch.randn(4, 64, 256),)


def load(name: str) -> zoo.Model:
    torch.manual_seed(0)
    module, args = PROGRAMS[name]()
    return zoo.as_model(name, (module.eval(), args))


@torch.no_grad()
def measure(name: str, arguments: argparse.Namespace) -> harness.Row:
    harness.progress(name)
    model = load(name)
    expected = harness.eager_result(model)
    function, result = harness.first_call(model, "npu", harness.backend_options(arguments))
    harness.check(name, result, expected, arguments.tolerance)
    calls = {"eager": lambda: model.run(model.module), "npu": lambda: model.run(function)}
    times = harness.median_milliseconds(calls, arguments.rounds)
    return {
        "model": name,
        **{f"{runner}_ms": time for runner, time in times.items()},
        "speedup": times["eager"] / times["npu"],
        "error": harness.compare(result, expected)[0],
    }


def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    harness.add_names_argument(parser, "programs", PROGRAMS)
    parser.add_argument("--rounds", type=harness.positive_int, default=6, help="of timing")
    arguments = parser.parse_args()
    rows = [measure(name, arguments) for name in arguments.programs]
    means = harness.geometric_means(rows, ["speedup"])
    if arguments.json:
        harness.print_json(programs=rows, geometric_mean=means)
    else:
        harness.print_table(rows, COLUMNS, means)


if __name__ == "__main__":
    harness.run_script(main)
