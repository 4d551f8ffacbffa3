"""The shapes of well-known models' gradients."""

Shape = tuple[int, ...]


def resnet50() -> list[Shape]:
    """As keras.applications.ResNet50: 214 tensors, 25.6 M values."""

    def convolution(side: int, inputs: int, outputs: int) -> list[Shape]:
        return [(side, side, inputs, outputs), *[(outputs,)] * 3]  # kernel, bias, gamma, beta

    shapes, channels = convolution(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(1, channels, width) + convolution(3, width, width)
            if block == 0:
                shapes += convolution(1, channels, 4 * width)
            shapes += convolution(1, width, 4 * width)
            channels = 4 * width
    return [*shapes, (channels, 1000), (1000,)]


def gpt2() -> list[Shape]:
    """The smallest GPT-2: 148 tensors, 124 M values."""
    width = 768
    norm: list[Shape] = [(width,), (width,)]

    def dense(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    attention = norm + dense(width, 3 * width) + dense(width, width)
    feed_forward = norm + dense(width, 4 * width) + dense(4 * width, width)
    return [(50257, width), (1024, width), *(attention + feed_forward) * 12, *norm]
