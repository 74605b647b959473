"""The tests of PyTorch's ``test_modules.py`` whose premise does not hold for some modules."""

import unittest

from devtest.opinfo.skips import DecorateInfo

_DROPOUTS = "AlphaDropout Dropout Dropout1d Dropout2d Dropout3d FeatureAlphaDropout"
_CHANGING_THE_FORMAT = """
    AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool3d AvgPool3d CircularPad2d CircularPad3d
    Conv3d ConvTranspose3d CrossMapLRN2d FractionalMaxPool2d FractionalMaxPool3d GLU InstanceNorm2d
    InstanceNorm3d LPPool3d LazyInstanceNorm2d LazyInstanceNorm3d LogSoftmax MaxPool3d MaxUnpool2d
    MaxUnpool3d NLLLoss2d Softmax Softmax2d Softmin TransformerDecoder Unfold Upsample
"""
_SKIPS = [
    ("it is random", "test_memory_format test_pickle test_save_load", f"{_DROPOUTS} RReLU"),
    ("it does not always work in place", "test_check_inplace", _DROPOUTS),
    ("it takes no device or dtype", "test_factory_kwargs", "TransformerDecoder TransformerEncoder"),
    ("it does not keep every memory format", "test_memory_format", _CHANGING_THE_FORMAT),
    (
        "some of its arguments are not tensors",
        "test_memory_format",
        "CTCLoss MultiheadAttention TransformerEncoderLayer",
    ),
    (
        "it returns a named tuple",
        "test_memory_format test_non_contiguous_tensors",
        "AdaptiveLogSoftmaxWithLoss",
    ),
    (
        "fused attention has no second derivative",
        "test_gradgrad",
        "Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder "
        "TransformerEncoderLayer",
    ),
]
"""A reason, the names of the tests, and the names of the modules."""


def skips_for(class_name: str) -> list[DecorateInfo]:
    return [
        DecorateInfo(unittest.skip(f"{class_name}: {reason}"), "TestModule", test)
        for reason, tests, modules in _SKIPS
        if class_name in modules.split()
        for test in tests.split()
    ]
