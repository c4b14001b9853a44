"""Estimates for the CPU beside the profiler's count of the same job, really run."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import netfit
from tests.pytorch.networks import Calls, ConvNet, Language, estimated_peak, mlp, profiled_peak, real_peak

# Elsewhere oneDNN picks other kernels, with other scratch.
MEASURED_CPU = torch.backends.cpu.get_cpu_capability() == "AVX2"


def assert_close(module, within=0.01, **settings):
    assert estimated_peak(module, **settings) == pytest.approx(real_peak(module, **settings), rel=within)


def test_a_hand_written_training_loop_needs_what_the_default_estimate_says():
    def train():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters())
        x, y = torch.randn(512, 256), torch.zeros(512, dtype=torch.long)
        for _ in range(2):
            optimizer.zero_grad()
            output = model(x)
            functional.cross_entropy(output, y).backward()
            optimizer.step()

    assert estimated_peak(mlp(), mode="train", batch=512) == pytest.approx(profiled_peak(train), rel=0.001)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "rmsprop", "adagrad", "none"])
def test_optimizers(optimizer, options):
    if "fused" in options and optimizer in ("rmsprop", "none"):
        options = {"momentum": 0.9} if optimizer == "rmsprop" else {"accumulate": 2}
    assert_close(mlp(), 0.001, mode="train", batch=4, optimizer=optimizer, options=options)


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "infer"},
        {"mode": "infer", "options": {"keep_output": True}},
        {"mode": "train", "optimizer": "sgd", "options": {"momentum": 0.9}},
        {"mode": "train", "options": {"accumulate": 4}},
        {"mode": "train", "options": {"freeze": "0,2"}},
        {"mode": "train", "options": {"checkpoint": "0-3"}},
        {"mode": "train", "options": {"loss": nn.MSELoss()}},
        {"mode": "train", "options": {"loss": lambda output: output.square().mean()}},
    ],
    ids=["infer", "keep_output", "momentum", "accumulate", "freeze", "checkpoint", "loss module", "loss function"],
)
def test_settings(settings):
    assert_close(mlp(classes=256), 0.002, batch=512, **settings)


@pytest.mark.parametrize("precision", ["amp", "bf16", "fp16"])
def test_narrow_types(precision):
    assert_close(mlp(64, 6), 0.01 if MEASURED_CPU else 0.3, mode="train", batch=256, precision=precision)


@pytest.mark.parametrize("mode", ["infer", "train"])
def test_narrow_convolutions_go_where_this_processor_sends_them(mode):
    layers = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1))
    assert_close(layers, 0.15, mode=mode, batch=8, input=(64, 64), precision="bf16")


@pytest.mark.parametrize("options", [{}, {"checkpoint": "blocks.0,blocks.1,blocks.2"}], ids=str)
def test_residual_network(options):
    assert_close(ConvNet(), 0.01 if MEASURED_CPU else 0.2, mode="train", batch=4, input=(32, 32), options=options)


@pytest.mark.skipif(not MEASURED_CPU, reason="the scratch rules are those of oneDNN's AVX2 kernels")
@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(24, 40, 3, padding=1),
        nn.Conv2d(24, 20, 3, stride=2),
        nn.Conv2d(24, 48, 1),
        nn.Conv2d(24, 24, 3, groups=24),
        nn.Conv2d(24, 24, 5, groups=24),
        nn.Conv2d(24, 24, 3, groups=6),
        nn.Conv2d(24, 32, 3, padding=2, dilation=2),
        nn.Conv2d(24, 32, 3).to(memory_format=torch.channels_last),
        nn.ConvTranspose2d(24, 16, 2, stride=2),
    ],
    ids=str,
)
def test_convolution_scratch(layer, mode):
    assert_close(nn.Sequential(nn.Conv2d(24, 24, 1), layer), 0.05, mode=mode, batch=4, input=(48, 48))


@pytest.mark.parametrize(("mode", "dropout"), [("train", 0.0), ("train", 0.1), ("infer", 0.0)])
def test_transformer(mode, dropout):
    assert_close(Language(dropout=dropout), 0.05, mode=mode, batch=4, input=(256,))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    model = Calls(lambda self, x: self.rnn(x)[0][:, -1], rnn=kind(48, 64, 2, batch_first=True))
    assert_close(model, 0.1, mode="train", batch=32, input=(20, 48))


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize(
    "function",
    [
        functional.mish,
        lambda x: functional.interpolate(x, scale_factor=2),
        lambda x: x.roll((1, 1), (2, 3)),
        lambda x: x * (x > 0),
        lambda x: x.max(1)[0],
        lambda x: x.logsumexp(1),
    ],
)
def test_operators_that_allocate_otherwise_than_on_meta(function, mode):
    model = Calls(lambda self, x: function(self.layer(x)), layer=nn.Linear(32, 32))
    assert_close(model, 0.03, mode=mode, batch=8, input=(16, 32, 32))


def test_packed_sequences():
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]

    model, example = Calls(forward, rnn=nn.LSTM(32, 64)), (torch.randn(32, 12, 32), torch.tensor([4, 12] * 16))
    assert_close(model, 0.2, mode="train", options={"example": example})
    on_gpu = netfit.estimate(model, mode="train", options={"example": example})
    assert next(layer.shape for layer in on_gpu.replay.layers if layer.name == "rnn") == (16 * 16, 64)


def test_views_are_free_and_a_reused_layer_counts_each_time():
    def forward(self, x):
        for _ in range(5):
            x = self.layer(x.view(-1, 2, 64).transpose(0, 1)[0:2].transpose(0, 1).flatten(1)).tanh()
        return x

    assert_close(Calls(forward, layer=nn.Linear(128, 128), unused=nn.Linear(64, 64)), 0.001, mode="train", batch=512)


def test_gradients_of_branches_are_summed_in_place():
    def forward(self, x):
        x = self.layer(x)
        return (x * 2).sum(1) + (x * 3).sum(1) + (x * 4).sum(1)

    assert_close(Calls(forward, layer=nn.Linear(8, 512)), 0.001, mode="train", batch=512)


def test_a_step_of_ones_own():
    def step(model, inputs, optimizer):
        with torch.autocast(inputs.device.type):
            loss = (model(inputs) - model(inputs.flip(0))).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    assert_close(mlp(64), 0.01 if MEASURED_CPU else 0.3, mode="train", batch=256, options={"step": step})


def test_a_selection_that_follows_from_the_example_is_exact():
    model = Calls(lambda self, x, keep: self.body(x[keep]), body=mlp())
    example = torch.randn(600, 256), torch.arange(600) % 3 == 0
    assert_close(model, 0.005, mode="train", optimizer="none", options={"example": example})
