"""One of torchrun's two ranks. It knows nothing of probe, and saves what each step truly held."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.on_torch.loops import TOKENS, Net, loss_of

dist.init_process_group("gloo")
tokens = TOKENS.chunk(2)[dist.get_rank()]


def train(name, model, called):
    optimizer, whole = torch.optim.Adam(model.parameters()), lambda x: x
    if name == "sharded":
        whole = lambda x: x.full_tensor()  # noqa: E731
    for _ in range(3):
        optimizer.zero_grad()
        (loss := loss_of(called, tokens)).backward()
        truth = {f"grad/{n}": whole(p.grad).clone() for n, p in model.named_parameters()}
        dist.all_reduce(loss.detach())  # in place, as loops do for their own logs
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    truth |= {f"weight/{n}": whole(p).detach() for n, p in model.named_parameters()}
    if dist.get_rank() == 0:
        np.savez(f"{sys.argv[1]}/{name}.npz", loss=loss.item() / 2, **truth)


model = Net()
train("copies", model, torch.nn.parallel.DistributedDataParallel(model))
model = Net()
model.blocks[0].up = torch.nn.Linear(8, 1)  # so that the second rank's shard is empty
model.blocks[0].down = torch.nn.Linear(1, 8)
for part in (*model.blocks, model):
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
train("sharded", model, model)
dist.destroy_process_group()
