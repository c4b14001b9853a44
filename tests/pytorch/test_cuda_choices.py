"""What CUDA does otherwise than the meta device, against sizes worked out by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import netfit
from netfit.analysis.job import prepare
from netfit.devices.context import cublas_workspace
from netfit.devices.lookup import find_device
from netfit.runtimes.pytorch.tracing import autocast
from tests.pytorch.networks import Calls, ConvNet, Language, mlp, requested, saved, sizes

SUMMED = {"loss": lambda output: output.sum(), "keep_output": False}


def trained(module, **settings):
    return netfit.estimate(module, mode="train", **{"optimizer": "none", "options": SUMMED, **settings})


def attending(**keywords):
    def forward(self, x):
        x = self.layer(x)
        return functional.scaled_dot_product_attention(x, x, x, **keywords)

    return forward


@pytest.mark.parametrize(
    ("device", "precision", "width", "masked", "kernel"),
    [
        ("cuda", "fp16", 64, False, "flash"),
        ("cuda", "amp", 64, False, "flash"),
        ("cuda", "bf16", 20, False, "flash"),
        ("cuda", "fp32", 64, False, "efficient"),
        ("cuda", "fp16", 64, True, "efficient"),
        ("t4", "fp16", 64, False, "efficient"),
        ("t4", "fp16", 20, False, None),
        ("gtx-1080", "fp16", 20, False, "efficient"),
        ("t4", "bf16", 64, False, None),
        ("cuda", "fp32", 30, False, None),
    ],
)
def test_attention_kernel(device, precision, width, masked, kernel):
    keywords = {"attn_mask": torch.ones(250, 250, dtype=torch.bool)} if masked else {}
    model = Calls(attending(**keywords), layer=nn.Linear(width, width))
    answer = trained(model, device=device, precision=precision, batch=2, input=(4, 250, width))
    used = [name for name in ("flash", "efficient") if sizes(answer, f"scaled_dot_product_{name}_attention output")]
    assert used == [kernel] * bool(kernel)
    assert (saved(answer) > 2 * 4 * 250 * 250 * 4) == (kernel is None)


@pytest.mark.parametrize(
    ("precision", "width", "padded"),
    [("fp16", 32, (256, 32)), ("fp16", 160, (256, 192)), ("fp32", 32, (192, 64)), ("fp32", 96, (256, 128))],
)
def test_attention_sums_its_gradient_in_whole_tiles(precision, width, padded):
    answer = trained(Calls(attending(), layer=nn.Linear(width, width)), precision=precision, input=(1, 150, width))
    product = [4 * 150 * width] * (precision == "fp32")
    assert sizes(answer, "attention accumulator")[: len(product) + 1] == [*product, 4 * padded[0] * padded[1]]


def test_dropout_keeps_a_byte_for_each_element():
    model = nn.Sequential(nn.Linear(8, 1000), nn.Dropout())
    assert saved(trained(model, batch=100)) - saved(trained(model[:1], batch=100)) == 100 * 1000
    assert saved(trained(model, batch=100, device="cpu")) - saved(trained(model[:1], batch=100)) == 100 * 1000 * 4


def test_foreach_is_the_default_and_costs_one_copy_of_the_weights():
    default, loop, fused = (
        trained(mlp(512, 8), optimizer="adam", options=options) for options in ({}, {"foreach": 0}, {"fused": 1})
    )
    assert requested(default) - requested(fused) == pytest.approx(4 * default.replay.parameters, rel=0.01)
    assert requested(fused) < requested(loop) < requested(default)
    assert "optimizer-temporaries" in [finding.id for finding in default.findings]


def test_each_thread_keeps_a_cublas_workspace():
    assert sizes(trained(mlp(), device="h100"), "cuBLAS workspace") == [cublas_workspace(find_device("h100"))] * 2
    assert not sizes(trained(nn.Conv2d(3, 8, 3)), "cuBLAS workspace")


def test_amp_casts_a_reused_weight_once_and_keeps_norms_in_float32():
    model = Calls(lambda self, x: self.norm(self.a(self.a(x))), a=nn.Linear(100, 100), norm=nn.LayerNorm(100))
    answer = trained(model, precision="amp", batch=7)
    first = [b for b in answer.timeline.buffers if b.start < answer.replay.trace.phase_span("steady").start]
    forward = [(buffer.label, buffer.size) for buffer in first if buffer.category == "activations"]
    assert forward.count(("to_copy output", 100 * 100 * 2)) == 1
    assert forward.count(("addmm output", 7 * 100 * 2)) == 2
    assert ("layer_norm output", 7 * 100 * 4) in forward


def test_a_models_own_autocast_and_cuda_calls_work_without_a_gpu():
    def forward(self, x):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            x = self.a(x.cuda() + torch.zeros(100, device="cuda:0") + torch.ones(100).to("cuda"))
            with torch.autocast(x.device.type, enabled=False):
                return self.a(x.float())

    assert sizes(trained(Calls(forward, a=nn.Linear(100, 100)), batch=3), "addmm output")[:2] == [600, 1200]


def test_amp_survives_checkpointing():
    plain, recomputed = (
        trained(Language(), precision="amp", batch=8, options={**SUMMED, "checkpoint": plan})
        for plan in ("", "layers.0,layers.1")
    )
    assert saved(recomputed) < saved(plain) / 3


@pytest.mark.parametrize(("policies", "key"), [(autocast.CUDA, "AutocastCUDA"), (autocast.CPU, "AutocastCPU")])
def test_every_operator_that_is_cast_is_one_that_pytorch_casts(policies, key):
    in_cudnn = {"lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input", "lstm.data", "gru.data"}
    missing = {name for name in policies if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)}
    assert missing <= in_cudnn | {"rms_norm"}  # Older releases leave it alone.


def test_only_cudnn_convolutions_take_a_workspace():
    assert max(sizes(trained(nn.Conv2d(64, 64, 3), batch=8), "cuDNN workspace")) > 0
    assert not sizes(trained(nn.Conv2d(64, 64, 3, groups=64), batch=8), "cuDNN workspace")


def test_batch_norm_keeps_a_dense_copy_of_a_strided_input():
    model = Calls(lambda self, x: self.norm(x[:, :, ::2]), norm=nn.BatchNorm2d(4))
    on_gpu, on_cpu = (saved(trained(model, device=device, batch=2, input=(4, 20, 10))) for device in ("cuda", "cpu"))
    assert on_gpu - on_cpu == 2 * 4 * 10 * 10 * 4


def test_rms_norm_is_fused():
    model = nn.Sequential(nn.Linear(8, 1000), nn.RMSNorm(1000))
    assert saved(trained(model, batch=50)) - saved(trained(model[:1], batch=50)) == 50 * 1000 * 4 + 50 * 4


def test_a_recurrent_layer_is_one_call_with_a_range():
    answer = trained(Calls(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(8, 64, batch_first=True)), input=(5000, 8))
    reserve = next(buffer for buffer in answer.timeline.buffers if buffer.label.startswith("reserve"))
    assert reserve.low == 5000 * 64 * 3 * 4 < reserve.size < reserve.high
    assert len(answer.timeline.buffers) < 100


def test_the_verdict_uses_what_is_needed_under_pressure():
    settings = {"mode": "train", "batch": 128, "input": (96, 96), "options": {"context": 0}}
    answer = netfit.estimate(ConvNet(64), **settings)
    assert answer.timeline.floor_bytes <= answer.need.likely < answer.peak_bytes
    assert netfit.estimate(ConvNet(64), budget=answer.need.high, **settings).verdict == "fits"
    assert netfit.estimate(ConvNet(64), budget=answer.peak_bytes // 2, **settings).verdict == "does not fit"


def test_the_host_holds_the_weights_only_while_loading():
    answer = netfit.estimate(mlp())
    load = answer.host.phases["load"]
    assert (load.peak.requested, load.held.requested) == (4 * answer.replay.parameters, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "amp"])
def test_against_a_real_gpu(precision):
    from netfit.runtimes.pytorch.real import PyTorchRun

    model, settings = Language(256, 4, 8000, 0.1), {"mode": "train", "batch": 32, "precision": precision}
    job = prepare(model, device="local", **settings)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run = PyTorchRun(job.model, job.settings)
    run.load()
    run.step()
    run.step()
    estimated = requested(netfit.estimate(model, device="local", **settings))
    assert estimated == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.1)


def test_cards_of_one_capability_share_a_trace_and_keep_their_own_contexts():
    job = prepare(ConvNet(), mode="train", batch=8, input=(32, 32), device="rtx-3060")
    small, large, older = (netfit.Estimate(job.on(find_device(name))) for name in ("rtx-3060", "rtx-3090", "t4"))
    assert small.timeline.buffers[-1] is large.timeline.buffers[-1] is not older.timeline.buffers[-1]
    more = 3 * (82 - 28) << 20
    assert (large.peak_bytes - small.peak_bytes, large.need.likely - small.need.likely) == (more, more)
