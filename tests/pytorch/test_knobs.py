import pytest
from torch import nn

from netfit.analysis.estimate import Estimate
from netfit.analysis.job import prepare
from tests.pytorch.networks import ConvNet, Language, mlp, requested


def knobs_of(model, **settings):
    job = prepare(model, **{"mode": "train", **settings})
    return job, {knob.name: knob for knob in job.runtime.knobs(job.model, job.settings)}


def plans(model, **settings):
    return [step.changes["checkpoint"] for step in knobs_of(model, **settings)[1]["checkpoint"].steps]


def test_a_micro_batch_keeps_the_effective_batch():
    _, knobs = knobs_of(mlp(), batch=12, options={"accumulate": 2})
    changes = [(step.changes["batch"], step.changes["accumulate"]) for step in knobs["batch"].steps]
    assert changes == [(6, 4), (4, 6), (3, 8), (2, 12), (1, 24)]


def test_batch_norm_is_never_left_with_one_sample():
    _, knobs = knobs_of(ConvNet(), batch=4, input=(8, 8))
    assert [step.value for step in knobs["batch"].steps] == [2]
    assert "batch norm" in knobs["batch"].steps[0].cost


def test_blocks_are_the_repeated_units_or_runs_of_a_plain_stack():
    assert plans(ConvNet(), batch=2, input=(8, 8))[-1] == ("blocks.0", "blocks.1", "blocks.2", "blocks.3")
    assert plans(Language())[-1] == ("layers.0", "layers.1")
    assert plans(mlp(depth=8), batch=64)[-1] == ("0-3", "4-7", "8-11", "12-15")


def test_plans_need_not_extend_each_other_and_the_last_block_comes_last():
    def block(inner, activations):
        return nn.Sequential(nn.Linear(64, inner), *(nn.GELU() for _ in range(activations)), nn.Linear(inner, 64))

    model = nn.Sequential(block(256, 1), block(256, 6), block(256, 1))
    assert plans(model, batch=32) == [("0",), ("1",), ("0", "1"), ("0", "1", "2")]


def test_a_block_that_overwrites_its_input_is_left_out():
    model = nn.Sequential(nn.Linear(8, 8), *(mlp(8, 2, 8) for _ in range(2)))
    model[1].insert(0, nn.ReLU(inplace=True))
    assert plans(model, batch=32) == [("2",)]


@pytest.mark.parametrize("name", ["batch", "checkpoint", "input"])
def test_ordered_knobs_never_need_more_further_on(name):
    job, knobs = knobs_of(ConvNet(norm=False), batch=8, input=(128, 96))
    floors = [Estimate(job.changed(step.changes)).timeline.floor_bytes for step in knobs[name].steps]
    assert knobs[name].ordered
    assert floors == sorted(floors, reverse=True)
    assert floors[-1] < 0.99 * Estimate(job).timeline.floor_bytes


def test_the_input_is_a_knob_only_if_the_model_takes_other_sizes():
    assert [step.value for step in knobs_of(Language())[1]["input"].steps] == [(96,), (64,), (32,)]
    assert "input" not in knobs_of(mlp())[1]
    assert "input" not in knobs_of(nn.Sequential(nn.Flatten(), nn.Linear(3 * 96 * 96, 4)), input=(3, 96, 96))[1]


def test_inference_and_a_users_step_have_fewer_knobs():
    assert [*knobs_of(mlp(), mode="infer", batch=7)[1]] == ["batch", "precision"]

    def step(model, inputs, optimizer):
        model(inputs).sum().backward()

    assert [*knobs_of(mlp(), batch=8, options={"step": step})[1]] == ["implementation", "checkpoint"]


def test_scales():
    job = prepare(ConvNet(), batch=3, input=(64, 128))
    batch, size, *_ = job.runtime.scales(job.model, job.settings)
    assert (batch.value, batch.values[0], size.value) == (3, 1, (3, 64, 128))
    assert (3, 128, 256) in size.values
    assert requested(Estimate(job.changed(size.changes((3, 128, 256))))) > requested(Estimate(job))


def test_the_lines_for_a_gpu_use_a_gradient_scaler():
    job = prepare(mlp(), mode="train", batch=8)
    after = job.changed({"precision": "amp", "batch": 4, "accumulate": 2}).settings
    code = "\n".join(job.runtime.instructions(job.model, job.settings, after))
    assert 'with torch.autocast("cuda"):' in code
    assert "scaler.scale(loss / 2).backward()" in code
    assert compile(code, "pasted", "exec")
    assert not job.runtime.instructions(job.model, job.settings, job.settings)


def test_a_knob_that_cannot_help_is_not_searched():
    def turnable(model, **settings):
        knobs = knobs_of(model, **settings)[1]
        return [name for name in ("implementation", "keep_output") if knobs[name].steps]

    assert turnable(ConvNet(), batch=64, budget="1GiB") == []
    assert turnable(Language(), batch=256, budget="1GiB") == ["keep_output"]
    assert turnable(mlp(4096), budget="1GiB") == ["implementation"]
