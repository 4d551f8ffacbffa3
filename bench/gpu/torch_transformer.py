"""GPT-2's training step in PyTorch: autocast, a GradScaler and AdamW."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import probe
from bench.gpu.sizes import Size

TAPS = re.compile(r"blocks\.\d+(\.attention|\.hidden)?$")
"""Three in each block, as in the JAX step."""


class Attention(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads, self.qkv = size.heads, nn.Linear(size.width, 3 * size.width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3 * self.heads, -1)).transpose(1, 2).chunk(3, 1)
        return (
            functional.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2)
        )


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.width
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.out = Attention(size), nn.Linear(width, width)
        self.up, self.hidden = nn.Linear(width, 4 * width), nn.GELU("tanh")
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(self.attention(self.norm1(x)))
        return x + self.down(self.hidden(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(size.vocabulary, size.width))
        self.positions = nn.Parameter(0.02 * torch.randn(size.length, size.width))
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.blocks))
        self.last = nn.LayerNorm(size.width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens[:, :-1], self.tokens) + self.positions
        for block in self.blocks:
            x = block(x)
        logits = self.last(x) @ self.tokens.T
        return functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


class Training:
    """A CPU has no fast float16, so there it is all in float32."""

    def __init__(self, size: Size, device: str) -> None:
        torch.manual_seed(0)
        self.device, self.model = device, Transformer(size).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.scaler = torch.amp.GradScaler(device, 1024.0, enabled=device == "cuda")
        self.tokens = torch.randint(size.vocabulary, (size.batch, size.length + 1), device=device)

    def watcher(self, logdir: str, *, taps: re.Pattern[str] | bool = False) -> probe.Probe:
        return probe.Probe(self.model, self.optimizer, logdir=logdir, activations=taps)

    def step(self, after_backward: Callable[[Tensor], object] = lambda loss: None) -> None:
        self.optimizer.zero_grad()
        with torch.autocast(self.device, enabled=self.device == "cuda"):
            loss = self.model(self.tokens)
        self.scaler.scale(loss).backward()
        after_backward(loss)
        self.scaler.step(self.optimizer)
        self.scaler.update()
