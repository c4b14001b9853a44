"""Seeded random networks, convolutional and transformer, written in ONNX's text form."""

import numpy as np
from onnx import numpy_helper

from tests.tiling.cases import graph


class _Network:
    def __init__(self, seed):
        self.random, self.lines, self.weights = np.random.default_rng(seed), [], []
        self.opset = self.pick(13, 17, 23)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def op(self, text):
        self.lines.append(f"t{len(self.lines)} = {text}")
        return f"t{len(self.lines) - 1}"

    def weight(self, *shape, fan_in=1):
        values = self.random.standard_normal(shape, np.float32) / np.float32(fan_in**0.5)
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def length(self, x, axis):
        return self.op(f"Gather({self.op(f'Shape({x})')}, [{axis}])")

    def model(self, inputs, *outputs):
        names = [f"y{index}" for index in range(len(outputs))]
        lines = [*self.lines, *(f"{name} = Identity({each})" for name, each in zip(names, outputs, strict=True))]
        return graph(inputs, "\n".join(lines), self.opset, ", ".join(names), self.weights)


class _Convolutional(_Network):
    def conv(self, x, channels, filters, size=3, attributes=None):
        kernel = self.weight(filters, channels, size, size, fan_in=channels * size * size)
        x = self.op(f"Conv<{attributes or f'pads={[size // 2] * 4}'}>({x}, {kernel}, {self.weight(filters)})")
        return self.op(f"{self.pick('Relu', 'LeakyRelu', 'Tanh')}({x})")

    def residual(self, x):
        return self.op(f"Add({x}, {self.conv(self.conv(x, 8, 48, self.pick(1, 3)), 48, 8, self.pick(1, 3, 5))})")

    def irregular(self, x):
        pads = f"pads={self.random.integers(0, 3, 4).tolist()}"
        first = self.pick(pads, f"{pads}, dilations=[2,1]", f"{pads}, strides=[2,1]", 'auto_pad="SAME_UPPER"')
        return self.conv(self.conv(x, 8, 40, self.pick(2, 3, 4), first), 40, 8, 1)

    def pooled(self, x):
        kind, ceil = self.pick("MaxPool", "AveragePool"), self.pick(0, 1)
        window = f"kernel_shape=[3,3], pads=[1,1,1,1], strides=[{self.pick(1, 2, 3)},1], ceil_mode={ceil}"
        return self.conv(self.op(f"{kind}<{window}>({self.conv(x, 8, 40)})"), 40, 8, 1)

    def padded(self, x):
        mode = self.pick("reflect", "edge", "constant")
        x = self.op(f'Pad<mode="{mode}">({self.conv(x, 8, 40, 1)}, [0,0,{self.pick(1, 2)},1,0,0,{self.pick(0, 2)},1])')
        return self.conv(self.op(f"Slice({x}, [{self.pick(0, 1)}], [-1], [2])"), 40, 8)

    def enlarged(self, x):
        transposed = f"ConvTranspose<strides=[2,1], pads=[1,1,1,1]>({x}, {self.weight(8, 8, 4, 3, fan_in=48)})"
        resized = f'Resize<mode="{self.pick("nearest", "linear", "cubic")}">({x}, , [1.0,1.0,2.0,1.0])'
        x = self.op(self.pick(transposed, resized, f"DepthToSpace<blocksize=2>({self.conv(x, 8, 32, 1)})"))
        return self.conv(self.conv(x, 8, 24), 24, 8, 3, "pads=[1,1,1,1], strides=[2,2]")

    def skipped(self, x):
        """A level of a U-Net, which is resized to the shape of its skip."""
        low = self.conv(self.conv(x, 8, 64, 3, "pads=[1,1,1,1], strides=[2,2]"), 64, 8)
        high = self.op(f'Resize<mode="linear">({low}, , , {self.op(f"Shape({x})")})')
        return self.conv(self.conv(self.op(f"Concat<axis=1>({x}, {high})"), 16, 40), 40, 8, 1)

    def gated(self, x):
        wide = self.conv(x, 8, 40)
        return self.conv(self.op(f"Mul({wide}, {self.op(f'GlobalAveragePool({wide})')})"), 40, 8, 1)

    def build(self, free):
        sizes = {"batch": self.pick(1, 1, 3), "height": int(self.random.integers(70, 130)), "width": self.pick(10, 13)}
        blocks = self.residual, self.irregular, self.pooled, self.padded, self.enlarged, self.skipped, self.gated
        made = ["x"]
        for _ in range(self.pick(2, 3, 4)):
            made.append(self.pick(*blocks)(made[-1]))
        batch, height, width = (name if free else size for name, size in sizes.items())
        return self.model(f"float[{batch},8,{height},{width}] x", made[-1], *made[1 : self.pick(1, 2)]), sizes


class _Transformer(_Network):
    def linear(self, x, inner=16, outer=16):
        return self.op(
            f"Add({self.op(f'MatMul({x}, {self.weight(inner, outer, fan_in=inner)})')}, {self.weight(outer)})"
        )

    def norm(self, x):
        if self.opset >= 17:
            return self.op(f"LayerNormalization({x}, {self.weight(16)})")
        centred = self.op(f"Sub({x}, {self.op(f'ReduceMean<axes=[-1]>({x})')})")
        variance = self.op(f"ReduceMean<axes=[-1]>({self.op(f'Mul({centred}, {centred})')})")
        return self.op(f"Div({centred}, {self.op(f'Sqrt({variance})')})")

    def reshape(self, x, like, *last):
        target = self.op(f"Concat<axis=0>({self.length(like, 0)}, {self.length(like, 1)}, {list(last)})")
        return self.op(f"Reshape({x}, {target})")

    def attention(self, x, mask):
        parts = [self.linear(x) for _ in range(3)]
        q, k, v = (self.op(f"Transpose<perm=[0,2,1,3]>({self.reshape(each, each, 4, 4)})") for each in parts)
        if self.opset >= 23:
            mixed = self.op(f"Attention<is_causal={self.pick(0, 1)}>({q}, {k}, {v})")
        else:
            scores = self.op(f"MatMul({q}, {self.op(f'Transpose<perm=[0,1,3,2]>({k})')})")
            # The scale follows a length of the scores, which must stay that of the whole.
            scale = self.op(f"Sqrt({self.op(f'Cast<to=1>({self.length(scores, self.pick(1, 2))})')})")
            scores = self.op(f"Add({self.op(f'Div({scores}, {scale})')}, {mask})")
            mixed = self.op(f"MatMul({self.op(f'Softmax<axis=-1>({scores})')}, {v})")
        mixed = self.op(f"Transpose<perm=[0,2,1,3]>({mixed})")
        return self.norm(self.op(f"Add({x}, {self.linear(self.reshape(mixed, mixed, 16))})")), k

    def feed_forward(self, x):
        flat = self.pick(False, True)
        wide = self.linear(self.op(f"Reshape({x}, [-1,16])") if flat else x, 16, 128)
        narrow = self.linear(self.op(f"Mul({wide}, {self.op(f'Erf({wide})')})"), 128, 16)
        return self.norm(self.op(f"Add({x}, {self.reshape(narrow, x, 16) if flat else narrow})"))

    def mask(self):
        mask = self.op(f"Mul({self.op('Cast<to=1>(mask)')}, [-9.0])")
        mask = self.op(f"Unsqueeze({mask}, [1,2])")
        if self.opset < 17:
            return mask
        square = self.op(f"Concat<axis=0>({self.length('ids', 1)}, {self.length('ids', 1)})")
        future = self.op(f"Trilu({self.op(f'Expand([-99.0], {square})')}, {self.op('Squeeze([1])')})")
        return self.op(f"Add({mask}, {future})")

    def build(self, free):
        sizes = {"batch": self.pick(1, 2, 5), "tokens": int(self.random.integers(60, 130))}
        places = self.op(f"Slice({self.weight(400, 16)}, [0], {self.length('ids', 1)}, [0])")
        x, mask, keys = self.op(f"Add({self.op(f'Gather({self.weight(2, 16)}, ids)')}, {places})"), self.mask(), []
        for _ in range(self.pick(1, 2)):
            x, key = self.attention(x, mask)
            x, keys = self.feed_forward(x), [*keys, key]
        shape = ",".join(name if free else str(size) for name, size in sizes.items())
        return self.model(f"int64[{shape}] ids, int64[{shape}] mask", x, *keys[: self.pick(0, 2)]), sizes


def random_graph(seed):
    """A model, and sizes for its free dimensions. Odd seeds give transformers, and one in three has none free."""
    model, sizes = (_Transformer if seed % 2 else _Convolutional)(seed).build(free=seed % 3 > 0)
    return model, sizes if seed % 3 else {}
