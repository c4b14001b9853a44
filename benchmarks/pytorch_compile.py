"""`compile` beside real Inductor on the CPU: the allocator's peak over two steps. It needs a C++ compiler.

python -m benchmarks.pytorch_compile [NAME...]
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

import netfit
from tests.pytorch.networks import ConvNet, Language, on_cpu, real_peak, requested


class _Llama(nn.Module):
    def __init__(self, checkpointed: bool = False) -> None:
        super().__init__()
        sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, use_cache=False, **sizes))
        if checkpointed:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.model(tokens, labels=tokens)


def _perceptron() -> nn.Module:
    blocks = [(nn.LayerNorm(256), nn.Linear(256, 1024), nn.GELU(), nn.Dropout(), nn.Linear(1024, 256)) for _ in "123"]
    return nn.Sequential(nn.Linear(256, 256), *(layer for block in blocks for layer in block))


CASES: dict[str, tuple[Callable[[], nn.Module], dict[str, Any]]] = {
    "perceptron": (_perceptron, {"mode": "train", "batch": 4096}),
    "convolutions": (lambda: ConvNet(32), {"mode": "train", "batch": 16, "input": (64, 64)}),
    "encoder": (Language, {"mode": "train", "batch": 32}),
    "llama": (_Llama, {"mode": "train", "batch": 8, "input": 256}),
    "llama-checkpointed": (lambda: _Llama(True), {"mode": "train", "batch": 8, "input": 256}),
    "llama-inference": (_Llama, {"mode": "infer", "batch": 8, "input": 256}),
}


def main() -> None:
    torch.set_num_threads(1)
    for name in sys.argv[1:] or CASES:
        build, settings = CASES[name]
        eager = requested(netfit.estimate(build(), **on_cpu(settings)))
        settings = {**settings, "options": {"compile": True}}
        estimate = requested(netfit.estimate(build(), **on_cpu(settings)))
        real = [real_peak(build(), **settings) for _ in range(2)][-1]  # The first run compiles.
        print(f"{name}: real {real:,}; estimate {estimate / real - 1:+.1%}; eager estimate {eager / real - 1:+.1%}")


if __name__ == "__main__":
    main()
