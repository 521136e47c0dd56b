"""Programs of the ops that take another form on an NPU, with their inputs, for any NPU's tests."""

import torch
import torch.nn.functional as F


def transposed(x, weight, bias):
    line, volume = x[:, :, 0], x[:1, :, None]
    return {
        "one convolution": F.conv_transpose2d(x, weight, bias, 2, 1),
        "uneven phases": F.conv_transpose2d(x, weight[..., :3, :3], None, 2, 1, 1),
        "gaps": F.conv_transpose2d(x, weight[..., :2, :2], bias, (3, 1)),
        "dilated groups": F.conv_transpose1d(line, weight[:, :, 0], None, 2, 3, 1, 2, 3),
        "volume": F.conv_transpose3d(volume, weight.view(4, 3, 4, 2, 2), bias, 2),
    }


def images(x, grid):
    return {
        "shuffle": F.pixel_shuffle(x, 2),
        "unshuffle": F.pixel_unshuffle(x, 2),
        "reflect": F.pad(x, (2, 1, -1, 3), "reflect"),
        "reflect a slice": F.pad(x[:, :, 0, 1:-1], (2, 2), "reflect"),
        "replicate": F.pad(x, (2, 0, 1, 3), "replicate"),
        "unfold": x.unfold(2, 3, 2).contiguous(),
        "columns": F.unfold(x, (2, 3), 2, 1, (1, 2)),
        "nearest": F.interpolate(x, scale_factor=1.5),
        "bilinear": F.interpolate(x, scale_factor=(0.7, 2.5), mode="bilinear"),
        "antialiased": F.interpolate(x, (4, 3), mode="bicubic", antialias=True),
        "uneven pooling": F.adaptive_avg_pool2d(x, (4, 3)),
        "sampled": F.grid_sample(x, grid, align_corners=False),
        "sampled to the border": F.grid_sample(x, grid, "bilinear", "border", True),
    }


def beside_special_pixels(x, grid):
    return {
        "doubled": F.interpolate(x, scale_factor=2.0, mode="bilinear"),
        "one axis": F.interpolate(x, (6, 13), mode="bilinear", align_corners=True),
        "fraction": F.interpolate(x, scale_factor=(1, 1.5), mode="bilinear", align_corners=True),
        "cubic": F.interpolate(x, (11, 13), mode="bicubic", align_corners=True),
        "sampled": F.grid_sample(x, grid, align_corners=False),
        "sampled to the border": F.grid_sample(x, grid, "bilinear", "border", False),
    }


def special_pixels():
    x, grid = torch.randn(1, 3, 6, 7), torch.rand(1, 3, 4, 2) * 2 - 1
    x[0, 0, 1, 1], x[0, 1, 3, 3], x[0, 2, ::5, ::6] = torch.nan, torch.inf, -torch.inf
    grid[0, 0, :, 0] = grid[0, 1, :, 1] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    return x, grid


def orders(x, tied, ids):
    best = x.flatten(1).topk(5)
    return {
        "first of the largest": tied.argmax(1),
        "first of the smallest": tuple(tied.min(-1, keepdim=True)),
        "largest of all": tied.argmax(),
        "largest integer": ids.argmax(1),
        "smallest": tuple(x.topk(2, 1, largest=False)),
        "rows and columns": (best.values, best.indices // 4, best.indices % 4),
        "sorted": tuple(ids.sort(descending=True, stable=True)),
        "histogram": ids.clamp(-9, 9).float().histc(4, -2, 3),
        "running sums": (x.cumsum(1), (ids > 0).cumsum(1), (ids * 10_001).cumsum(0)),
        "squared error": F.mse_loss(x, tied),
    }


def experts(x, router, weights):
    """As `transformers` runs a mixture of experts."""
    shares, chosen = (x @ router).softmax(-1).topk(2)
    in_order, places = chosen.flatten().sort()
    ends = in_order.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
    rows = F.grouped_mm(x[places // 2].bfloat16(), weights, offs=ends)
    return {"chosen": chosen, "shares": shares, "rows": rows}


def _eighths(*shape):
    """Different values that float16 holds, so that there is one right order."""
    count = torch.Size(shape).numel()
    return (torch.randperm(count) - count // 2).view(shape) / 8


def _whole(*shape):
    return torch.randint(-3, 4, shape)


PROGRAMS = {
    transposed: lambda: (torch.randn(2, 4, 5, 6), torch.randn(4, 3, 4, 4), torch.randn(3)),
    images: lambda: (torch.randn(2, 4, 6, 8), _eighths(2, 3, 4, 2) / 2),
    orders: lambda: (_eighths(3, 9, 4), _whole(3, 9, 4).float(), _whole(3, 11)),
    # With whole numbers, bfloat16 rounds no product.
    experts: lambda: (
        torch.eye(6, 8) * 2,
        _eighths(8, 4),
        _whole(4, 16, 8).bfloat16().transpose(1, 2),
    ),
}
