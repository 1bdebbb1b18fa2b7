from dataclasses import replace

import pytest

from mlgo.gemm.layers import Conv, Dense, MatMul, Omission, TransposedConv
from mlgo.shapes.lowering import Target, lower_for_acl


def lower(layer, ip="g710", layout="nhwc", fast_math=False):
    return lower_for_acl(layer, Target(ip, layout, fast_math))


def conv(size=56, inputs=64, outputs=64, kernel=(3, 3), stride=1, padding=None, **more):
    padding = padding or (kernel[0] // 2, kernel[1] // 2) * 2
    sizes = {"size": (size, size), "output_size": (size // stride,) * 2, "stride": (stride, stride)}
    return Conv(
        name="",
        batch=more.pop("batch", 1),
        inputs=inputs,
        outputs=outputs,
        kernel=kernel,
        padding=padding,
        **sizes,
        **more,
    )


def deconv(kernel, outputs, **more):
    sizes = {"size": (8, 12), "output_size": (16, 24), "kernel": (kernel, kernel), "stride": (2, 2)}
    return TransposedConv(name="", batch=2, inputs=16, outputs=outputs, **sizes, **more)


@pytest.mark.parametrize(
    ("layer", "target", "shape"),
    [
        (conv(), {}, (196, 64, 64, 36)),
        (conv(dtype="f16"), {}, (3136, 64, 576, 1)),
        (conv(dtype="qasymm8"), {"fast_math": True}, (3136, 64, 576, 1)),
        (conv(dtype="f16"), {"fast_math": True}, (196, 64, 64, 36)),
        (conv(batch=4, size=7), {}, (4, 64, 64, 36)),
        (conv(batch=4, stride=2), {}, (784, 64, 576, 4)),
        (conv(dilation=(2, 2), padding=(2, 2, 2, 2)), {}, (3136, 64, 576, 1)),
        (conv(kernel=(1, 7)), {}, (56 * 28, 64, 64, 8)),
        (conv(kernel=(1, 7)), {"layout": "nchw"}, (3136, 64, 448, 1)),
        (conv(kernel=(5, 5)), {"fast_math": True}, (196, 64, 64, 64)),
        (conv(kernel=(5, 5)), {"ip": "g71"}, (3136, 64, 1600, 1)),
        (conv(size=4), {"layout": "nchw"}, (4, 64, 64, 16)),
        (conv(inputs=8), {"layout": "nchw"}, (3136, 64, 72, 1)),
        (conv(outputs=8), {"ip": "g72"}, (196, 8, 64, 36)),
        (conv(224, 3, 32, stride=2, padding=(0, 0, 1, 1)), {}, (12544, 32, 27, 1)),
        (conv(224, 3, 32, stride=2), {"ip": "g76"}, (12544, 32, 27, 1)),
        (conv(groups=4, batch=3), {"layout": "nchw"}, (3136, 16, 145, 4)),
        (deconv(2, 4), {}, (96, 16, 16, 2)),
        (deconv(3, 32), {}, (24, 32, 16, 36)),
        (deconv(2, 4, dtype="qasymm8_signed", per_channel=True), {}, (384, 4, 64, 2)),
        (Dense(name="", rows=1, inputs=3, outputs=2, constant=False), {"ip": "midgard"}, (1, 2, 3, 1)),
    ],
)
def test_layers_that_reach_the_trees(layer, target, shape):
    assert lower(layer, **target) == shape


@pytest.mark.parametrize(
    ("layer", "target", "reason", "omission"),
    [
        (conv(groups=64), {}, "depthwise", Omission.NO_GEMM),
        (conv(groups=4), {}, "only in NCHW", Omission.UNSUPPORTED),
        (conv(outputs=8), {}, "its direct", Omission.NO_GEMM),
        (conv(kernel=(5, 5)), {}, "its direct", Omission.NO_GEMM),
        (conv(kernel=(5, 5)), {"ip": "g78"}, "its indirect", Omission.NO_GEMM),
        (conv(224, 3, 32, stride=2), {}, "its direct", Omission.NO_GEMM),
        (conv(224, 3, 64), {"layout": "nchw"}, "its direct", Omission.NO_GEMM),
        (conv(outputs=32, kernel=(7, 7)), {"layout": "nchw"}, "its fft", Omission.NO_GEMM),
        (deconv(3, 16), {}, "its direct", Omission.NO_GEMM),
        (replace(conv(), size=(4, 4, 4)), {}, "3-D", Omission.NO_GEMM),
        (deconv(2, 4, groups=2), {}, "cannot run", Omission.UNSUPPORTED),
        (MatMul(name="", m=2, n=2, k=2, batch=2), {}, "MatMul kernels", Omission.UNSUPPORTED),
        (
            Dense(name="", rows=1, inputs=3, outputs=2, constant=False),
            {},
            "MatMul kernels",
            Omission.UNSUPPORTED,
        ),
    ],
)
def test_layers_that_do_not(layer, target, reason, omission):
    left_out = lower(replace(layer, name="it"), **target)
    assert reason in left_out.reason
    assert (left_out.name, left_out.omission) == ("it", omission)
