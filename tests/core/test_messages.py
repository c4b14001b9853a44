import re
from pathlib import Path

import numpy as np
import pytest

import netfit
from netfit import FileError, SettingError, limits
from netfit.runtimes import find_runtime
from netfit.shapes import parse_shape
from netfit.sources import load_model
from netfit.units import format_size
from tests.onnx.graphs import make, save


def test_a_module_of_one_letter_is_imported(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.py").write_text("import torch\ndef factory():\n    return torch.nn.Linear(4, 2)\n")
    assert netfit.estimate("q:factory", input=(4,), device="cpu").replay.parameters == 10


@pytest.mark.parametrize("path", [r"C:\models\net.cfg", "C:/models/net.cfg"])
def test_a_windows_path_is_a_path(path):
    with pytest.raises(FileError, match="models"):
        load_model(path)


def test_a_runtime_lists_every_option_however_many():
    options = find_runtime("darknet").options
    with pytest.raises(SettingError, match=f"Choose from {', '.join(options.help())}"):
        options.parse({"zzz": 1}, "darknet")


def test_too_many_axes_name_the_limit(tmp_path):
    ones, said = (1,) * (limits.RANK + 1), "33 axes.* past the limit of 32"
    wide_input = make(f"(float{list(ones)} x) => (float[?] y) {{ y = Relu(x) }}")
    wide_weight = make("(float[1] x) => (float[?] y) { y = Add(x, w) }", w=np.float32([1]))
    wide_weight.graph.initializer[0].dims[:] = ones
    for model in (wide_input, wide_weight):
        with pytest.raises(FileError, match=said):
            netfit.estimate(save(tmp_path, model))
    with pytest.raises(SettingError, match=said):
        parse_shape(ones)


def test_the_manual_gives_every_general_limit():
    manual = (Path(__file__).parents[2] / "docs" / "files.md").read_text()
    given = set(re.findall(r"\| ([^|]+) \|$", manual, re.MULTILINE))
    for name in filter(str.isupper, dir(limits)):
        value = getattr(limits, name)
        assert given & {f"{value:,}", format_size(value).replace(".00", ""), f"2^{value.bit_length() - 1}"}, name
