import copy
import io

import pytest
import torch
from torch import nn

import netfit
from netfit.runtimes.pytorch.checkpointing import checkpoint_blocks
from tests.pytorch.networks import Calls, ConvNet, Language, mlp


def trained_once(model, inputs):
    torch.manual_seed(0)
    output = model(inputs)
    getattr(output, "logits", output).square().mean().backward()
    return {**model.state_dict(), **{f"{name}.grad": each.grad for name, each in model.named_parameters()}}


def assert_trains_alike(model, blocks, inputs):
    """In float64, where summing in another order is far inside the tolerance and any real fault far outside it."""
    model, inputs = model.double(), inputs.double() if inputs.is_floating_point() else inputs
    recomputing = checkpoint_blocks(copy.deepcopy(model), blocks)
    torch.testing.assert_close(trained_once(recomputing, inputs), trained_once(model, inputs), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("model", "blocks", "inputs"),
    [
        (ConvNet(), ["blocks.0", "blocks.2", "blocks.2"], torch.randn(2, 3, 8, 8)),
        (ConvNet(), ["blocks.1-2", "blocks.1"], torch.randn(2, 3, 8, 8)),
        (mlp(16), ["0-1", "2-5"], torch.randn(4, 16)),
        (Language(dropout=0.3), "layers.1", torch.randint(9, (2, 8))),
    ],
)
def test_gradients_statistics_and_names_are_unchanged(model, blocks, inputs):
    assert_trains_alike(model, blocks, inputs)


def test_a_list_that_grows_after_the_call():
    def dense(self, x):
        features = [x]
        for layer in (self.a, self.b):
            features.append(layer(features))
        return torch.cat(features, 1)

    a, b = (Calls(lambda self, parts: self.layer(torch.cat(parts, 1)), layer=nn.Linear(n, 4)) for n in (4, 8))
    assert_trains_alike(Calls(dense, a=a, b=b), ["a", "b"], torch.randn(2, 4))


def test_a_language_models_cache_is_not_filled_twice():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=50))
    assert_trains_alike(model, ["transformer.h.0"], torch.randint(50, (2, 8)))


def test_a_checkpointed_module_can_be_copied_and_saved():
    model = checkpoint_blocks(ConvNet(), ["blocks.0", "blocks.1-2"])
    torch.save(model, io.BytesIO())
    copy.deepcopy(model)(torch.randn(2, 3, 8, 8)).sum().backward()
    assert all(each.grad is None for each in model.parameters())


def test_a_bad_plan_changes_nothing():
    model = Language()
    with pytest.raises(netfit.NetfitError, match="layers is never called itself"):
        checkpoint_blocks(model, ["layers.0", "layers"])
    assert "forward" not in vars(model.layers[0])
