"""ONNX's own tests of single nodes. `python -m benchmarks.engine_node_cases` runs their expanded forms too."""

from collections import defaultdict

import pytest

from tests.engine.node_cases import Case, collect


@pytest.fixture(scope="module")
def cases():
    return [case for case in collect() if "_expanded" not in case.name]


@pytest.mark.parametrize("constants", [None, 1], ids=["operands fed", "operands stored"])
def test_none_is_wrong_and_few_are_refused(tmp_path, cases, constants):
    names = defaultdict(list)
    for case in cases:
        # One input alone is stored itself, which runs the operator on constants only.
        names[Case(case, constants and min(len(case.model.graph.input) - 1, 1)).verdict(tmp_path)].append(case.name)
    assert names["wrong"] == []
    assert len(names["refused"]) < 10, names["refused"]
    assert len(names["right"]) > 1000
