"""Loops that know nothing of probe. Each saves its last gradients, as they first were."""

import sys

import numpy as np
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.on_torch.loops import TOKENS, Net, gradients_of, loss_of


def save(name, model, **more):
    np.savez(f"{sys.argv[1]}/{name}.npz", **gradients_of(model), **more)


def scaled(name, unscales, **options):
    model, scaler = Net(reentrant=True), torch.amp.GradScaler("cpu", 2.0**20)
    optimizer, scales = torch.optim.AdamW(model.parameters(), **options), []
    for _ in range(8):
        optimizer.zero_grad()
        total = 0
        for half in TOKENS.chunk(2):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, half) / 2
            scaler.scale(loss).backward()
            total += loss.item()
        scales.append(scaler.get_scale())
        save(name, model, loss=total, scales=scales)
        if unscales:
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()


def with_a_closure():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        save("closure", model, loss=loss.item(), scales=[1] * 8)
        return loss

    for _ in range(8):
        optimizer.step(closure)


def compiled():
    model = Net()
    _, optimizer = (torch.optim.Adam(model.parameters()) for _ in range(2))  # one is never used
    called = torch.compile(model, backend="eager", fullgraph=True)
    update = torch.compile(optimizer.step, backend="eager")
    for __ in range(8):
        (model.words.weight.sum() * np.nan).backward()  # a batch that is given up
        optimizer.zero_grad()
        (loss := loss_of(called)).backward()
        save("compiled", model, loss=loss.item(), scales=[1] * 8)
        clip_grad_value_(model.parameters(), 0.01)
        update()


def adversaries():
    maker, judge = nn.Sequential(nn.Linear(2, 3)), nn.Sequential(nn.Linear(3, 1))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (maker, judge)]
    for _ in range(8):
        judge(maker(torch.ones(5, 2))).mean().backward()
        for optimizer in optimizers:
            optimizer.step()


scaled("clipped", unscales=True)
scaled("fused", unscales=False, fused=True)
with_a_closure()
compiled()
adversaries()
