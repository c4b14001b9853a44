"""What `fit` prints is pasted into a real training loop on the CPU."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import netfit
from netfit.analysis.job import prepare
from tests.pytorch.networks import ConvNet, mlp, on_cpu, profiled_peak, requested

PLAIN_LOOP = """
for inputs, target in loader:
    output = model(inputs)
    loss = criterion(output, target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def train(original, lines, batch, shape):
    """The peak of two updates with `lines` pasted in, and the gradients of the first."""
    images, labels = torch.randn(batch, *shape, generator=torch.manual_seed(0)), torch.arange(batch) % 10
    loop = next((i for i, line in enumerate(lines) if line.startswith("for ")), len(lines))
    gradients = []

    def note_gradients(optimizer, *_):
        if not gradients:
            gradients.extend(each.grad.numpy().copy() for each in optimizer.param_groups[0]["params"])

    def work():
        model = copy.deepcopy(original)
        names = {"torch": torch, "netfit": netfit, "criterion": functional.cross_entropy, "lr": 1e-3}
        names |= {"model": model, "batch_size": batch, "optimizer": torch.optim.Adam(model.parameters())}
        exec("\n".join(lines[:loop]), names)
        names["optimizer"].register_step_pre_hook(note_gradients)
        size = names["batch_size"]
        inputs = torch.empty(size, *shape)
        parts = zip(images.split(size) * 2, labels.split(size) * 2, strict=True)
        names["loader"] = ((inputs.copy_(part), target) for part, target in parts)
        exec("\n".join(lines[loop:]) or PLAIN_LOOP, names)

    return profiled_peak(work), gradients


NO_HOLES = {"MALLOC_MMAP_THRESHOLD_": 4096}
"""The holes in the heap do not shrink with the tensors, and in networks this small they would decide."""


def fitted(model, share, vary, **settings):
    """Fit into the memory that the job would take with only a share of its tensors."""
    settings = on_cpu({"mode": "train", **settings, "options": NO_HOLES})
    original = netfit.estimate(model, **settings)
    budget = original.peak_bytes - int((1 - share) * requested(original))
    return netfit.fit(model, budget=budget, vary=vary, optimistic=True, **settings)


torch.manual_seed(0)


@pytest.mark.parametrize(
    ("model", "batch", "shape", "vary", "share", "tolerance"),
    [
        (ConvNet(depth=8), 8, (3, 32, 32), "checkpoint", 0.6, 0),
        (mlp(64, 12), 1024, (64,), "checkpoint", 0.7, 0),
        (ConvNet(norm=False), 16, (3, 32, 32), "batch,keep_output", 0.4, 1e-4),
        (mlp(512, 1), 4, (512,), "implementation", 0.8, 0),
        (mlp(32, 12), 8192, (32,), "precision", 0.7, 0.1),
    ],
    ids=["blocks", "runs", "accumulation", "fused", "amp"],
)
def test_the_peak_falls_as_promised_and_the_gradients_stay(model, batch, shape, vary, share, tolerance):
    answer = fitted(model, share, vary, batch=batch, input=shape)
    assert answer.fits
    before, gradients = train(model, [], batch, shape)
    after, new_gradients = train(model, answer.choice.instructions, batch, shape)
    assert after < 0.85 * before
    assert after / before == pytest.approx(requested(answer.best) / requested(answer.original), abs=0.05)
    largest = max(abs(each).max() for each in gradients)
    torch.testing.assert_close(new_gradients, gradients, rtol=0, atol=tolerance * largest)


def test_no_more_is_recomputed_than_is_needed():
    answer = fitted(ConvNet(depth=8), 0.6, "checkpoint", batch=8, input=(32, 32))
    plan = answer.best.job.settings.options.checkpoint
    assert 1 < len(plan) < 8
    fewer = answer.best.settings_dict()
    fewer["options"]["checkpoint"] = plan[:-1]
    assert netfit.estimate(ConvNet(depth=8), device="cpu", **fewer).peak_bytes > answer.best.budget_bytes


def test_the_largest_batch_on_a_card():
    answer = netfit.fit(mlp(1024), mode="train", device="rtx-3060", input=(4096, 1024), vary="batch")
    assert answer.fits
    assert answer.next_step.estimate.job.settings.batch == answer.best.job.settings.batch + 1
    assert not answer.next_step.estimate.fits()


def test_the_input_shrinks_only_when_nothing_else_will_do():
    settings = {"mode": "train", "batch": 2, "input": (512, 512), "optimizer": "none", "options": {"context": 0}}
    for budget, shrinks in (("240MiB", False), ("100MiB", True)):
        answer = netfit.fit(ConvNet(depth=1), budget=budget, **settings)
        assert answer.fits
        assert ("input" in [change.knob for change in answer.choice.changes]) == shrinks


@pytest.mark.parametrize("widths", [(256, 256, 256, 256), (64, 128, 256, 1024), (512, 64, 128, 1024)])
def test_no_other_plan_that_fits_recomputes_less(widths):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, each), nn.GELU(), nn.Linear(each, 64)) for each in widths))
    settings = on_cpu({"mode": "train", "batch": 1 << 18})
    job = prepare(model, **settings)

    def work(plan):
        return sum(widths[int(name)] for name in plan)

    plans = [plan for count in range(5) for plan in itertools.combinations("0123", count)]
    tops = {plan: netfit.Estimate(job.changed({"checkpoint": plan})).need.high for plan in plans}
    for budget in {top + (1 << 20) for top in tops.values()}:
        answer = netfit.fit(job.model, budget=budget, vary="checkpoint", **settings)
        assert answer.fits
        chosen = answer.best.job.settings.options.checkpoint or ()
        assert work(chosen) == min(work(plan) for plan, top in tops.items() if top <= budget)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.downs = nn.ModuleList([self.unit(3, 32), self.unit(32, 64)])
        self.middle = self.unit(64, 64)
        self.ups = nn.ModuleList([self.unit(128, 32), self.unit(64, 32)])

    @staticmethod
    def unit(inputs, width):
        layers = (
            (nn.Conv2d(each, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(True)) for each in (inputs, width)
        )
        return nn.Sequential(*itertools.chain(*layers))

    def forward(self, value):
        skips = []
        for down in self.downs:
            skips.append(down(value))
            value = functional.max_pool2d(skips[-1], 2)
        value = self.middle(value)
        for up in self.ups:
            value = up(torch.cat([functional.interpolate(value, scale_factor=2), skips.pop()], 1))
        return value


SEGMENTING = {"mode": "train", "batch": 16, "input": (512, 512)}


def test_the_plans_reach_what_checkpointing_each_top_level_block_does():
    by_hand = netfit.estimate(UNet(), options={"checkpoint": "downs.0,downs.1,middle,ups.0,ups.1"}, **SEGMENTING)
    least = netfit.fit(UNet(), budget="1GiB", vary="checkpoint", **SEGMENTING).best
    assert requested(least) <= requested(by_hand)


def test_amp_with_a_larger_batch_is_offered_and_few_replays_are_made():
    budget = netfit.estimate(UNet(), **{**SEGMENTING, "batch": 5}).need.high
    answer = netfit.fit(UNet(), budget=budget, **SEGMENTING)
    offered = [{change.knob: change.after for change in each.changes} for each in answer.alternatives]
    assert any({"batch": 8, "precision": "amp"}.items() <= each.items() for each in offered)
    assert answer.evaluator.replays <= 10


def test_the_largest_batch_is_found_though_batch_norm_refuses_one():
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(64))
    answer = netfit.fit(model, mode="train", device="t4", in_use=0, vary="batch")
    assert answer.fits
    assert not answer.next_step.estimate.fits()
    assert "add --batch 2" in answer.given_failure.message
