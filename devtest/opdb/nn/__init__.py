"""The layers and losses of ``torch.nn.functional``, and the kernels behind them."""

from devtest.opdb.nn import (
    activation,
    adaptive_pooling,
    attention,
    classification,
    convolution,
    distances,
    dropout,
    embedding,
    grid_sample,
    interpolation,
    linear,
    losses,
    normalization,
    padding,
    pooling,
    softmax,
)

OPS = [
    *activation.OPS,
    *softmax.OPS,
    *normalization.OPS,
    *linear.OPS,
    *convolution.OPS,
    *pooling.OPS,
    *adaptive_pooling.OPS,
    *padding.OPS,
    *losses.OPS,
    *classification.OPS,
    *distances.OPS,
    *embedding.OPS,
    *attention.OPS,
    *interpolation.OPS,
    *grid_sample.OPS,
    *dropout.OPS,
]
