"""The sizes of the transformer that both frameworks time."""

from typing import NamedTuple


class Size(NamedTuple):
    blocks: int
    width: int
    heads: int
    vocabulary: int
    length: int
    batch: int


GPT2 = Size(blocks=12, width=768, heads=12, vocabulary=50257, length=1024, batch=8)
TINY = Size(blocks=1, width=16, heads=2, vocabulary=50, length=8, batch=2)
