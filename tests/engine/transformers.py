"""Seeded transformers, in the many forms that exporters write."""

import math
import random

import numpy as np
from onnx import TensorProto

from tests.engine.graphs import Net


class RandomTransformer:
    """Its input 'x' is [batch, tokens, width]. A token is masked where its first value is under -1."""

    def __init__(self, seed, batch=None, tokens=None):
        self.pick = random.Random(seed).choice
        self.heads, self.depth = self.pick([2, 4]), self.pick([3, 8, 20])
        self.batch, self.tokens = batch or self.pick([1, 2, 3]), tokens or self.pick([1, 7, 33, 150, 530])
        self.width = self.heads * self.depth
        self.shape = self.batch, self.tokens, self.width
        self.net = Net(self.shape, seed, opset=self.pick([14, 20, 23]))
        self.op, x = self.net.op, "x"
        first = self.op("Gather", "x", self.net.constant(0), axis=2)
        self.seen = self.op("Unsqueeze", self.op("Greater", first, self.number(-1)), self.net.constant([1, 2]))
        for _ in range(self.pick([1, 2])):
            x = self.norm(self.op("Add", x, self.linear(self.attention(x))))
            x = self.op("Add", self.feed_forward(self.norm(x)), x)
        self.result = x

    def save(self, folder):
        return self.net.save(folder, self.result)

    def number(self, value):
        return self.net.constant(value, "f")

    def reshape(self, x, *shape):
        return self.op("Reshape", x, self.net.constant(shape))

    def linear(self, x, inner=None, outer=None):
        inner, outer = inner or self.width, outer or self.width
        bias, scale, form = self.net.weight(outer), inner**-0.5, self.pick(["plain", "plain", "flat", "transposed"])
        if form == "flat":
            flat = self.op("Gemm", self.reshape(x, -1, inner), self.net.weight(inner, outer, scale=scale), bias)
            return self.reshape(flat, self.batch, self.tokens, outer)
        matrix = self.net.weight(*((inner, outer) if form == "plain" else (outer, inner)), scale=scale)
        return self.op("Add", bias, self.op("MatMul", x, matrix if form == "plain" else self.op("Transpose", matrix)))

    def mean(self, x):
        if self.net.opset < 18:
            return self.op("ReduceMean", x, axes=[-1])
        return self.op("ReduceMean", x, self.net.constant([-1]))

    def norm(self, x):
        op, scale, centred = self.op, self.net.weight(self.width, centre=1, scale=0.2), self.pick([True, False])
        if self.net.opset >= 23 and self.pick([True, False]):
            return (
                op("LayerNormalization", x, scale, self.net.weight(self.width))
                if centred
                else op("RMSNormalization", x, scale)
            )
        x = op("Sub", x, self.mean(x)) if centred else x
        square = op("Mul", x, x) if self.pick([True, False]) else op("Pow", x, self.number(2))
        root = op("Sqrt", op("Add", self.mean(square), self.number(1e-5)))
        return op(
            "Mul", scale, op("Div", x, root) if self.pick([True, False]) else op("Mul", x, op("Reciprocal", root))
        )

    def feed_forward(self, x):
        op, wide = self.op, self.linear(x, outer=3 * self.width)
        form = self.pick(["erf", "tanh", "gated", *["node"] * (self.net.opset >= 20)])
        if form == "node":
            wide = op("Gelu", wide, approximate=self.pick(["none", "tanh"]))
        elif form == "gated":
            wide = op("Mul", op("Mul", wide, op("Sigmoid", wide)), self.linear(x, outer=3 * self.width))
        else:
            if form == "erf":
                gate = op("Erf", op("Div", wide, self.number(math.sqrt(2))))
            else:
                cubic = op("Add", wide, op("Mul", op("Pow", wide, self.number(3)), self.number(0.044715)))
                gate = op("Tanh", op("Mul", self.number(math.sqrt(2 / math.pi)), cubic))
            a, b, c = self.pick([(0, 1, 2), (0, 2, 1), (1, 2, 0)])
            factors = wide, op("Add", gate, self.number(1)), self.number(0.5)
            wide = op("Mul", op("Mul", factors[a], factors[b]), factors[c])
        return self.linear(wide, inner=3 * self.width)

    def split(self, x, heads, *order):
        x = self.reshape(self.linear(x, outer=heads * self.depth), self.batch, self.tokens, heads, self.depth)
        return self.op("Transpose", x, perm=order or (0, 2, 1, 3))

    def attention(self, x):
        if self.net.opset < 23:
            mixed = self.spelled_out(x)
        else:
            shared, causal = self.pick([1, 2, self.heads]), {"is_causal": self.pick([0, 1])}
            square = self.op("Expand", self.seen, self.net.constant([self.batch, 1, self.tokens, self.tokens]))
            # The first key is always seen, since ONNX Runtime's releases differ on a query that sees none.
            masks = self.pick([[], [self.op("Or", square, self.net.constant(np.arange(self.tokens) == 0))]])
            if self.pick([True, False]):
                parts = (self.linear(x, outer=each * self.depth) for each in (self.heads, shared, shared))
                return self.op("Attention", *parts, *masks, q_num_heads=self.heads, kv_num_heads=shared, **causal)
            mixed = self.op("Attention", *(self.split(x, n) for n in (self.heads, shared, shared)), *masks, **causal)
        return self.reshape(self.op("Transpose", mixed, perm=[0, 2, 1, 3]), *self.shape)

    def spelled_out(self, x):
        op, shared = self.op, self.pick([1, self.heads])
        scores = op("MatMul", self.split(x, self.heads), self.split(x, shared, 0, 2, 3, 1))
        scores = op(self.pick(["Div", "Mul"]), scores, self.number(self.pick([0.5, 2])))
        for form in self.pick([[], ["add"], ["choose"], ["causal", "add"], ["fill", "bias"]]):
            scores = self.masked(scores, form)
        weights = op("Softmax", scores, axis=-1)
        if self.pick([True, False]):
            weights = op("Where", op("IsNaN", weights), self.number(0), weights)
        return op("MatMul", weights, self.split(x, shared))

    def masked(self, scores, form):
        op, low = self.op, self.number(-1e4)
        if form == "add":
            return op(
                "Add", scores, op("Mul", op("Cast", op("Not", self.seen), to=TensorProto.FLOAT), self.number(-30))
            )
        if form == "choose":
            return op("Add", op("Where", self.seen, self.number(0), self.number(-30)), scores)
        if form == "bias":
            return op("Add", scores, self.net.weight(self.heads, 1, self.tokens))
        if form == "fill":
            return op("Where", op("Not", self.seen), self.number(-30), scores)
        places = op("Range", *map(self.net.constant, (0, self.tokens, 1)))
        return op("Where", op("LessOrEqual", places, op("Unsqueeze", places, self.net.constant([1]))), scores, low)
