"""Fine-tunes distilgpt2 on Python's own manual, with no mention of probe.

probe run --target nvfp4 --activations --weights --logdir runs/gpt2 bench/finetune.py
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, STEPS, SHAPE = "distilbert/distilgpt2", 8, (2, 64)


def batches() -> torch.Tensor:
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())[:120_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // SHAPE[1] * SHAPE[1]].view(-1, SHAPE[1])
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[: len(rows) // SHAPE[0] * SHAPE[0]].view(-1, *SHAPE)


def pretrained() -> torch.nn.Module:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_pretrained(NAME).train()


if __name__ == "__main__":
    model = pretrained()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    for batch in batches()[:STEPS]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
