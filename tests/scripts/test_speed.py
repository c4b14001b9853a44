"""Scripts that compile, and that let cuDNN search."""

import pytest

from tests.pytorch.networks import saved, sizes

TRAINING = """
model = nn.Sequential(nn.Linear(64, 256), nn.Softplus(), nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.Linear(256, 1)).cuda()
{}
optimizer = torch.optim.SGD(model.parameters())
for step in range(1000):
    optimizer.zero_grad()
    model(torch.randn(512, 64, device=device)).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "line", ["model = torch.compile(model)", "model.compile()", "model.forward = torch.compile(model.forward)"]
)
def test_a_compiled_module_saves_less(script, line):
    eager, compiled = (script.passes(TRAINING.format(each)) for each in ("", line))
    assert saved(compiled) < 0.6 * saved(eager)


def test_a_compiled_function_is_said_to_be_eager(script):
    answer = script.passes("torch.compile(lambda x: x.sin(), mode='default')(held)")
    assert "traced as eager code" in " ".join(answer.replay.warnings)


def test_cudnn_searches_again_for_each_new_shape(script):
    answer = script.passes(
        """
        torch.backends.cudnn.benchmark = True
        layer = nn.Conv2d(64, 64, 3).cuda()
        for images in (torch.randn(8, 64, 32, 32), torch.randn(8, 64, 32, 32), torch.randn(8, 64, 48, 48)):
            layer(images.cuda())
    """,
        options={"whole_loops": True},
    )
    assert len(sizes(answer, "cuDNN benchmark's workspace")) == 2
