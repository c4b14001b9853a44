"""Models, losses, optimizers and examples in the forms in which users have them."""

import functools

import pytest
import torch
from torch import nn

import netfit
from netfit import SettingError
from netfit.formats.pytorch.references import parse_call
from netfit.memory import Category

SOURCE = """
import argparse
from torch import nn
from beside import WIDTH

argparse.ArgumentParser().parse_args()

def make(inputs=8, width=WIDTH, bias=True):
    return nn.Linear(inputs, width, bias=bias)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my (old) nets").mkdir()
    (tmp_path / "my (old) nets" / "nets.py").write_text(SOURCE)
    (tmp_path / "my (old) nets" / "beside.py").write_text("WIDTH = 4")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("call", "parameters"), [("", 36), ("()", 36), ("(16, width=2)", 34), ("(bias=false)", 32)])
def test_a_factory_in_a_file_takes_arguments(folder, call, parameters):
    assert netfit.estimate(f"my (old) nets/nets.py:make{call}").replay.parameters == parameters


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("nets.py:make", {}, "there is no file nets.py"),
        ("my (old) nets/nets.py:made", {}, "has no attribute 'made'"),
        ("my (old) nets/nets.py:make(depth=2)", {}, "unexpected keyword argument 'depth'"),
        ("torch.nn:Linear(4, 4)", {"options": {"bias": 0}}, r"write 'torch.nn:Linear\(bias=0\)'"),
        ("torch.nn:Linear(4, 4)", {"mode": "train", "optimizer": "nadm"}, "Did you mean .*nadam"),
        ("torch.nn:Linear(4, 4)", {"mode": "train", "optimizer": 3}, "not an optimizer"),
        ("torch.nn:Linear(4, 4)", {"mode": "train", "optimizer": list}, "optimizer: list"),
        ("torch.nn:Linear(4, 4)", {"mode": "train", "optimizer": "nadam", "options": {"fused": 1}}, "own argument"),
        ("torch.nn:Linear(4, 4)", {"mode": "train", "options": {"loss": nn.Linear}}, "loss: Linear could not be built"),
    ],
)
def test_refusals(folder, model, settings, message):
    with pytest.raises(SettingError, match=message):
        netfit.estimate(model, **settings)


@pytest.mark.parametrize("arguments", ["(open('x', 'w'))", "(a=", "(**{})", "(1)(2)", "(a=nn.ReLU)", "(" * 300])
def test_arguments_are_only_read(arguments):
    with pytest.raises(SettingError, match="must be plain values"):
        parse_call(f"net{arguments}", "model")


def trained(**settings):
    return netfit.estimate(nn.Linear(256, 256, bias=False), mode="train", batch=64, **settings)


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [
        ("adadelta", 2),
        ("torch.optim:Adamax", 2),
        ("adam(amsgrad=True)", 3),
        (torch.optim.Rprop, 2),
        (functools.partial(torch.optim.SGD, momentum=0.9), 1),
        (lambda parameters: torch.optim.SGD(parameters), 0),
        (torch.optim.AdamW([nn.Parameter(torch.ones(1))], amsgrad=True), 3),
    ],
)
def test_any_optimizer_keeps_its_own_state(optimizer, copies):
    answer = trained(optimizer=optimizer)
    held = answer.timeline.categories_at(len(answer.replay.trace.events))
    assert held[Category.OPTIMIZER] // (4 * 256 * 256) == copies
    assert answer.to_dict()["settings"]["optimizer"] == "other"


def test_the_settings_of_another_optimizer_can_be_given_back():
    answer = trained(optimizer="nadam")
    assert netfit.estimate(nn.Linear(256, 256, bias=False), **answer.settings_dict()).need == answer.need


def test_a_known_optimizers_class_is_that_optimizer():
    assert trained(optimizer=torch.optim.AdamW).settings_dict() == trained(optimizer="adamw").settings_dict()


@pytest.mark.parametrize("loss", [nn.MSELoss, "MSELoss", "mse_loss", "torch.nn:MSELoss(reduction=mean)"])
def test_a_loss_class_is_built(loss):
    assert (
        trained(options={"loss": loss}).timeline.requested == trained(options={"loss": nn.MSELoss()}).timeline.requested
    )


def test_a_loss_takes_its_own_tensors_to_the_device():
    loss = nn.CrossEntropyLoss(weight=torch.ones(256))
    assert max(trained(options={"loss": loss}).timeline.requested) >= max(trained().timeline.requested) + 4 * 256
    assert loss.weight.device.type == "cpu"


class TakesLists(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, images, targets=None):
        assert targets is None or [each["boxes"].shape for each in targets] == [(4, 4)] * len(images)
        return self.conv(torch.stack(images) if images[0].dim() == 3 else torch.cat(images))


IMAGE, TARGET = torch.zeros(3, 32, 32), {"boxes": torch.zeros(4, 4)}


@pytest.mark.parametrize(
    "example", [([IMAGE] * 4, [TARGET] * 4), {"images": (IMAGE,) * 4, "targets": (TARGET,) * 4}, [IMAGE] * 4]
)
@pytest.mark.parametrize("batch", [None, 3, 9])
def test_a_list_of_samples_is_the_batch(example, batch):
    answer = netfit.estimate(TakesLists(), batch=batch, options={"example": example})
    assert (answer.job.settings.batch, answer.job.settings.input) == (batch or 4, (3, 32, 32))
    assert answer.replay.layers[-1].shape == (batch or 4, 4, 32, 32)


def test_a_list_of_batches_is_not():
    answer = netfit.estimate(TakesLists(), batch=5, options={"example": [torch.zeros(2, 3, 8, 8)] * 2})
    assert answer.replay.layers[-1].shape == (10, 4, 8, 8)


def test_inference_says_what_forgetting_no_grad_costs():
    deep = nn.Sequential(*(each for _ in range(9) for each in (nn.Linear(256, 256), nn.ReLU(inplace=True))))
    careful, forgetful = (netfit.estimate(deep, batch=1024, options={"no_grad": each}) for each in (None, False))
    assert max(forgetful.timeline.requested) - max(careful.timeline.requested) == 7 << 20
    assert "assumes torch.no_grad()" in careful.caveats[0]
    assert "7.00 MiB more" in careful.caveats[0]
    assert forgetful.caveats == trained().caveats == []


SMALL_DETECTOR = "(min_size=64, max_size=96, rpn_post_nms_top_n_train=64, box_batch_size_per_image=32"


def test_a_detector_trains_as_it_stands_and_says_which_variant():
    pytest.importorskip("torchvision")
    pretrained, scratch = (
        netfit.estimate(
            f"torchvision:maskrcnn_resnet50_fpn{SMALL_DETECTOR}{end}", mode="train", batch=2, precision="amp"
        )
        for end in (", weights=DEFAULT)", ", weights_backbone=None)")
    )
    assert "53 batch norms are frozen" in pretrained.caveats[0]
    assert "every layer trains" in scratch.caveats[0]
    shapes = {layer.name: layer.shape for layer in pretrained.replay.layers}
    assert shapes["roi_heads.mask_predictor.mask_fcn_logits"][0] == 2 * 32 // 4


def test_timm_takes_a_size_and_says_so_when_it_needs_one():
    pytest.importorskip("timm")
    name = "timm:vit_tiny_patch16_224(depth=1"
    assert netfit.estimate(f"{name}, img_size=64, pretrained=True)").job.settings.input == (3, 64, 64)
    with pytest.raises(SettingError, match=r"write 'timm:vit_tiny_patch16_224\(img_size=64\)'"):
        netfit.estimate(f"{name})", input=(64, 64))
