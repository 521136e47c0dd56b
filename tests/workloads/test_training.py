import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_npu_backend as npu
from support import compiled, placed


class Classifier(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.block = nn.Sequential(nn.Linear(36, 20), nn.LayerNorm(20), nn.GELU(), nn.Dropout(0.3))
        self.head, self.checkpointed = nn.Linear(20, 3), checkpointed

    def forward(self, x, labels):
        x = self.features(x).flatten(1)
        x = checkpoint(self.block, x, use_reentrant=False) if self.checkpointed else self.block(x)
        return nn.functional.cross_entropy(self.head(x), labels)


def train(model, function, batches):
    """Two batches accumulate into each step."""
    torch.manual_seed(2)
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for index, batch in enumerate(batches):
        losses.append(function(*batch))
        losses[-1].backward()
        if index % 2:
            optimiser.step()
            optimiser.zero_grad()
    return losses, model.state_dict()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_follows_eager(checkpointed):
    model = Classifier(checkpointed)
    twin = copy.deepcopy(model)
    batches = [(torch.randn(6, 2, 8, 8), torch.randint(3, (6,))) for _ in range(6)]
    got, want = train(model, compiled(model), batches), train(twin, twin, batches)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert set(placed()) == {"aicore", "aicpu"}, npu.report()


def test_embedding_gradient_skips_the_padding_row():
    table, ids = nn.Embedding(7, 5, padding_idx=2), torch.tensor([[1, 2, 1], [6, 2, 1]])
    got, want = (
        torch.autograd.grad(f(ids).sin().sum(), table.weight) for f in (compiled(table), table)
    )
    torch.testing.assert_close(got, want)
    assert set(placed()) == {"aicore"}


def test_compiled_optimiser_step():
    def optimise(wrap):
        torch.manual_seed(0)
        parameters = [nn.Parameter(torch.randn(shape)) for shape in ((4, 3), (5,))]
        step = wrap(torch.optim.AdamW(parameters, lr=0.1, foreach=True).step)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
        return parameters

    got = optimise(lambda step: torch.compile(step, backend="npu"))
    torch.testing.assert_close(got, optimise(lambda step: step))
    assert placed()["aicore"] and not [f for f in npu.report().fallbacks if "foreach" in f.op]
