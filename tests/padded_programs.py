"""Random programs on [batch, length, WIDTH], in which every step could see the padding."""

import math
import random

import torch
import torch.nn.functional as F

WIDTH = 8


def along_length(function):
    """For the ops that want channels first."""
    return lambda x, w: function(x.transpose(1, 2), w).transpose(1, 2)


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


def attend(query, key, **options):
    attended = F.scaled_dot_product_attention(heads(query), heads(key), heads(key), **options)
    return attended.transpose(1, 2).flatten(2)


def written(x, w):
    rows = torch.arange(x.shape[1] - 1, -1, -1)
    return torch.ones(x.shape[0], 300, WIDTH).index_copy(1, rows, x)[:, : x.shape[1] + 1]


def assigned(x, w):
    x = x.clone()
    x[:, -2:] = x[:, :2] * 2
    return x


def positions(x):
    return torch.arange(x.shape[1])[:, None]


STEPS = {
    "linear": lambda x, w: F.linear(x, w[..., 0], w[0, :, 1]).tanh(),
    "sum": lambda x, w: x + x.sum(1, keepdim=True) / 16,
    "mean": lambda x, w: x - x.mean((0, 1)),
    "extremes": lambda x, w: x + (x - 9).amax(1, keepdim=True) + (x + 9).amin((0, 1)),
    "any": lambda x, w: x + (x > 0.5).any(1, keepdim=True) + (x > -1).all(0),
    "softmax": lambda x, w: x.softmax(1) + x.softmax(0),
    "log_softmax": lambda x, w: x.log_softmax(1) / 4,
    "layer_norm": lambda x, w: F.layer_norm(x, (WIDTH,)),
    "group_norm": along_length(lambda x, w: F.group_norm(x, 2, w[0, :, 0], w[1, :, 0])),
    "rms_norm": lambda x, w: x * (x.pow(2).mean(1, keepdim=True) + 1e-3).rsqrt(),
    "attention": lambda x, w: attend(x, x),
    "causal": lambda x, w: attend(x, x, is_causal=True),
    "cross": lambda x, w: attend(x, x[:, 1:], is_causal=True),
    "masked": lambda x, w: attend(x, x, attn_mask=positions(x) - positions(x).t() < 3),
    "contraction": lambda x, w: (x @ (x.transpose(1, 2) @ x) / 64).tanh(),
    "gram": lambda x, w: x @ (x.flatten(0, 1).t() @ x.flatten(0, 1) / 128).tanh(),
    "triangle": lambda x, w: (x @ x.transpose(1, 2)).tanh().triu(1) @ x / 8,
    "convolution": along_length(lambda x, w: F.conv1d(x, w, padding=1)),
    "strided": along_length(lambda x, w: F.conv1d(x, w, stride=2, padding=4, dilation=2)),
    "max_pool": along_length(lambda x, w: F.max_pool1d(x - 3, 3, 1, 1) + 3),
    "average_pool": along_length(lambda x, w: F.avg_pool1d(x, 3, 1, 1, count_include_pad=False)),
    "joined": lambda x, w: torch.cat([x[:, :1], x, x * 2, x[:, -1:]], 1)[:, ::2],
    "padded": lambda x, w: F.pad(x, (0, 0, 1, 2), value=0.5),
    "from_end": lambda x, w: x + x[:, -1:] - x[-1:, -2:].sum(1, keepdim=True),
    "flipped": lambda x, w: x + x.flip(0, 1),
    "differences": lambda x, w: F.pad(x[:, 1:] - x[:, :-1], (0, 0, 0, 1)),
    "indexed": lambda x, w: x + x[:, torch.tensor([-1, 0, -2])].sum(1, keepdim=True),
    "gathered": lambda x, w: x.gather(1, (x > 0).long() * (x.shape[1] - 1)),
    "merged": lambda x, w: x.flatten(0, 1).flip(0).view(x.shape),
    "reread": lambda x, w: x.transpose(1, 2).reshape(x.shape),
    "interleaved": lambda x, w: torch.stack([x, -x], 2).flatten(1, 2)[:, 1 : x.shape[1] + 1],
    "repeated": lambda x, w: x.repeat(1, 2, 1)[:, 1 : x.shape[1] + 1],
    "windows": lambda x, w: F.pad(x, (0, 0, 2, 0)).unfold(1, 3, 1).mean(-1),
    "scaled": lambda x, w: x / math.sqrt(x.shape[1]) + positions(x) / x.shape[1],
    "table": lambda x, w: x + (positions(x) * w[0, :, 0]).sin(),
    "made": lambda x, w: x * x.new_ones(WIDTH) + x.new_ones(x.shape[1], 1).cumsum(0) / 8,
    "written": written,
    "assigned": assigned,
}


class Steps(torch.nn.Module):
    def __init__(self, names):
        super().__init__()
        self.names, self.steps = names, [STEPS[name] for name in names]
        self.weight = torch.nn.Parameter(torch.randn(WIDTH, WIDTH, 3) / 4)

    def forward(self, x):
        x = x @ self.weight[..., 1]
        for step in self.steps:
            x = step(x, self.weight)
        return x, x.flatten()[1:] * 2


def random_program(seed):
    return Steps(random.Random(seed).choices(list(STEPS), k=4))
