"""What people's own modules, losses and steps do, and what must stay as it was around them."""

import dataclasses
import gc
import logging
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import netfit
from tests.pytorch.networks import Calls, ConvNet, estimated_peak, mlp, real_peak, requested, sizes


@dataclasses.dataclass
class Output:
    scores: torch.Tensor


def with_layer(forward):
    return Calls(forward, layer=nn.Linear(8, 5))


@pytest.mark.parametrize(
    "forward", [lambda self, x: Output(self.layer(x)), lambda self, x: (x, self.layer(x))], ids=["dataclass", "input"]
)
def test_the_loss_finds_the_trained_output(forward):
    assert sizes(netfit.estimate(with_layer(forward), mode="train", batch=3), "log_softmax output") == [3 * 5 * 4] * 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (with_layer(lambda self, x: self.layer(x).detach()), {}, "depends on no trained parameter"),
        (with_layer(lambda self, x: sys.exit(3)), {}, r"at test_users_code.py:\d+ .*SystemExit: 3"),
        (mlp(), {"loss": lambda output: 1 / 0}, r"at test_users_code.py:\d+ .*ZeroDivisionError.*Check your `loss`"),
        (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), {}, r"in 1 \(BatchNorm1d\) on a batch of 1"),
        (mlp(), {"example": "os:sep"}, "example: it holds no tensor"),
        (nn.TransformerEncoderLayer(8, 2), {}, "does not say what it takes"),
    ],
)
def test_refusals_point_at_the_cause(model, options, message):
    with pytest.raises(netfit.NetfitError, match=message):
        netfit.estimate(model, mode="train", options=options)


def test_every_generator_is_left_alone_even_when_the_model_fails():
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(5)
        np.random.seed(5)
        torch.manual_seed(5)

    model = with_layer(lambda self, x: random.random() * np.random.rand() / len(()))
    seed()
    expected = draws()
    seed()
    with pytest.raises(netfit.NetfitError, match="ZeroDivisionError"):
        netfit.estimate(model)
    assert draws() == expected


def test_a_step_cannot_change_the_users_own_optimizer():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def step(_model, inputs, _optimizer):
        model(inputs).sum().backward()
        optimizer.step()

    with pytest.raises(netfit.NetfitError, match="your own optimizer"):
        netfit.estimate(model, mode="train", options={"step": step})
    assert not optimizer.state
    step(None, torch.ones(1, 256), None)
    assert len(optimizer.state) == 8


def test_threads_get_the_same_answer_and_leave_the_process_as_it_was():
    def peak(_):
        return requested(netfit.estimate(f"tests.pytorch.networks:{ConvNet.__name__}", mode="train", precision="amp"))

    before = logging.root.manager.disable, gc.isenabled(), torch.get_rng_state().tolist()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(peak, range(4))) == {peak(0)}
    assert (logging.root.manager.disable, gc.isenabled(), torch.get_rng_state().tolist()) == before


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)


def test_an_encoder_takes_a_padding_mask_in_inference():
    example = {"src": torch.ones(2, 9, 16), "src_key_padding_mask": torch.zeros(2, 9, dtype=torch.bool)}
    answer = netfit.estimate(encoder(), options={"example": example})
    assert 2 * 9 * 32 * 4 in sizes(answer, "addmm output")
    assert "taken to have none" in answer.warnings[0]


def test_pytorchs_own_tests_of_a_tensor_need_no_option():
    mask = nn.Transformer.generate_square_subsequent_mask
    causal = Calls(lambda self, x: self.body(x, mask(512, x.device)), body=encoder())
    answer = netfit.estimate(causal, mode="train", input=(512, 16))
    assert (sizes(answer, "triu output")[0], answer.warnings) == (512 * 512 * 4, [])
    sampled = with_layer(lambda self, x: torch.distributions.Normal(self.layer(x), 1.0).log_prob(x[:, :5]))
    assert sizes(netfit.estimate(sampled, mode="train", batch=3), "log_softmax output")[0] == 3 * 5 * 4


def test_a_lazy_module_is_measured_as_it_is_estimated_and_stays_lazy():
    model, settings = nn.LazyLinear(300), {"mode": "train", "batch": 4, "input": (200,)}
    assert estimated_peak(model, **settings) == pytest.approx(real_peak(model, **settings), rel=0.01)
    assert nn.parameter.is_lazy(model.weight)


def test_printing_waiting_and_an_outer_autocast_change_nothing(capsys):
    def step(model, inputs, optimizer):
        sys.stdout.write(f"{model(inputs).shape}\n")
        torch.cuda.synchronize()

    with torch.autocast("cpu"):
        answer = netfit.estimate(nn.Linear(8, 5), options={"step": step})
        assert torch.is_autocast_enabled("cpu")
    assert sizes(answer, "addmm output") == [5 * 4] * 2
    assert capsys.readouterr() == ("", "torch.Size([1, 5])\n" * 2)
