"""A small model and its training loop, with what PyTorch itself says that each step held."""

import collections

import ml_dtypes
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import reference

TOKENS = torch.randint(0, 16, (8, 5), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.relu, self.down = nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.relu(self.up(x)))  # `up` gives a view, which `relu` changes


class Net(nn.Module):
    def __init__(self, blocks=2, reentrant=None):
        torch.manual_seed(0)
        super().__init__()
        self.words = nn.Embedding(16, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head = nn.Linear(8, 16, bias=False)
        self.head.weight, self.reentrant = self.words.weight, reentrant

    def forward(self, tokens):
        x = self.words(tokens)
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def loss_of(model, tokens=TOKENS):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.roll(1).ravel())


def as_numpy(x):
    x = x.detach().clone()
    if x.dtype == torch.bfloat16:
        return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return x.numpy()


def gradients_of(model):
    return {f"grad/{name}": as_numpy(p.grad) for name, p in model.named_parameters()}


def outputs_of(model, tokens=TOKENS):
    """Each module's output and its gradient, found with no in-place op in the way."""
    found = collections.OrderedDict()

    def keep(name, output):
        found[f"act/{name}"] = as_numpy(output)
        output.register_hook(lambda g: found.update({f"act_grad/{name}": as_numpy(g)}))
        return output.clone()

    for name, module in list(model.named_modules())[1:]:
        module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
    loss_of(model, tokens).backward()
    return found | gradients_of(model)


def assert_step(run, step, tensors):
    for name, x in tensors.items():
        reference.assert_matches(run[name], x, run.target, step=step)


def weight_bytes(model):
    return [as_numpy(x).tobytes() for x in model.state_dict().values()]
