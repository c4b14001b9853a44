"""Small networks, and the real peak of a job on the CPU."""

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import netfit
from netfit.analysis.job import prepare
from netfit.runtimes.pytorch.real import PyTorchRun


def mlp(width=256, depth=3, classes=10):
    layers = [each for _ in range(depth) for each in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, classes))


class Residual(nn.Module):
    def __init__(self, width, norm):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norm = nn.BatchNorm2d(width) if norm else nn.Identity()

    def forward(self, x):
        return torch.relu(x + self.second(torch.relu(self.norm(self.first(x)))))


class ConvNet(nn.Module):
    def __init__(self, width=16, depth=4, norm=True):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.Sequential(*(Residual(width, norm) for _ in range(depth)))
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


class Language(nn.Module):
    def __init__(self, width=64, depth=2, words=500, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True) for _ in range(depth)
        )
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Calls(nn.Module):
    """Runs `function(self, *inputs)`, with some submodules to hand."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def on_cpu(settings):
    return {**settings, "device": "cpu", "options": {"threads": torch.get_num_threads(), **settings.get("options", {})}}


def requested(answer):
    return max(answer.timeline.requested)


def estimated_peak(module, **settings):
    return requested(netfit.estimate(module, **on_cpu(settings)))


def profiled_peak(work):
    """The most bytes alive in PyTorch's CPU allocator while `work` runs."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def real_peak(module, **settings):
    job = prepare(module, **on_cpu(settings))

    def work():
        run = PyTorchRun(job.model, job.settings)
        run.load()
        run.step()
        run.step()

    return profiled_peak(work)


def sizes(answer, label):
    """The size of each buffer with a label, in order."""
    return [buffer.size for buffer in answer.timeline.buffers if buffer.label == label]


def saved(answer):
    """Bytes of activations alive when the first gradient is made."""
    timeline = answer.timeline
    moment = next(buffer.start for buffer in timeline.buffers if buffer.category == "gradients")
    return sum(buffer.size for buffer in timeline.live_at(moment) if buffer.category == "activations")
