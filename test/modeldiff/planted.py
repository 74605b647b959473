"""Bugs to plant in transformers' GPT-2 and ResNet, each with the module that should diverge."""

import torch
import torch.nn.functional as F


def after(module, change):
    module.register_forward_hook(lambda module, args, output: change(output))


def scale_by_2_percent(module):
    after(module, lambda y: y * 1.02)


def stale_last_row(module):
    after(module, lambda y: torch.cat([y[..., :-1, :], y[..., -2:-1, :]], -2))


def one_wild_element(module):
    def change(y):
        y = y.clone()
        y.view(-1)[-7] += 2 * y[..., -1, :].float().std()
        return y

    after(module, change)


def wrong_attention_scale(module):
    module.scaling *= 1.1


def quick_gelu(module):
    module.forward = lambda x: x * torch.sigmoid(1.702 * x)


def large_eps(module):
    module.eps = 1e-3


def narrow_accumulator(module):
    def forward(x):
        total = module.bias.expand(*x.shape[:-1], -1)
        for xs, ws in zip(x.split(16, -1), module.weight.split(16), strict=True):
            total = total + xs @ ws
        return total

    module.forward = forward


def last_term_dropped(module):
    module.weight.data[-1] = 0


def replicated_padding(module):
    module.padding_mode = "replicate"


def leaky_relu(module):
    module.forward = lambda x: F.leaky_relu(x, 0.01)


def damped_residual(module):
    module.forward = lambda x: module.activation(module.layer(x) + 0.97 * module.shortcut(x))


def weights_in_8_bits(module):
    module.weight.data = module.weight.data.to(torch.float8_e4m3fn).to(module.weight.dtype)


def swapped_channels(module):
    module.running_mean[[0, 1]] = module.running_mean[[1, 0]]


GPT2 = {
    scale_by_2_percent: "transformer.h.3.mlp.c_fc",
    wrong_attention_scale: "transformer.h.2.attn",
    quick_gelu: "transformer.h.4.mlp.act",
    large_eps: "transformer.h.0.ln_1",
    narrow_accumulator: "transformer.h.3.mlp.c_proj",
    stale_last_row: "transformer.h.1.attn.c_proj",
    last_term_dropped: "transformer.h.2.mlp.c_proj",
    one_wild_element: "transformer.h.4.ln_2",
}
RESNET = {
    scale_by_2_percent: "resnet.encoder.stages.2.layers.1.layer.0.convolution",
    large_eps: "resnet.encoder.stages.1.layers.1.layer.1.normalization",
    replicated_padding: "resnet.encoder.stages.0.layers.1.layer.1.convolution",
    leaky_relu: "resnet.encoder.stages.2.layers.3.layer.0.activation",
    damped_residual: "resnet.encoder.stages.1.layers.2",
    weights_in_8_bits: "resnet.encoder.stages.3.layers.0.layer.2.convolution",
    swapped_channels: "resnet.encoder.stages.2.layers.0.layer.2.normalization",
    stale_last_row: "resnet.embedder.pooler",
}
