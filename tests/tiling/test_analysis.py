import numpy as np
import pytest

from netfit.tiling.analysis import IMAGE, Dependency, Layouts, Region
from tests.tiling.cases import CASES, IDS, cuts_of, graph, random_feeds, session

ATTENTION = graph(
    "float[2,12,8] x",
    """h = Reshape(x, [2,12,2,4])  q = Transpose<perm=[0,2,1,3]>(h)  k = Transpose<perm=[0,2,3,1]>(h)
    v = Relu(q)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)""",
)
CONVOLUTIONS = graph(
    "float[1,4,32,32] x, float[4,4,3,3] w",
    """a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)  b = Conv<pads=[1,1,1,1]>(a, w)  y = Add(a, b)""",
)


def by_name(mapping):
    return {value.name: each for value, each in mapping.items()}


@pytest.mark.parametrize(("inputs", "node", "axes"), CASES, ids=IDS)
def test_a_piece_depends_only_on_what_its_cut_reads(inputs, node, axes):
    model = graph(inputs, node)
    cuts, run, feeds = cuts_of(model), session(model).run, random_feeds(model)
    (node,) = cuts.graph
    assert "".join(map(str, cuts.of(node))) == axes
    (whole,) = run(None, feeds)
    for axis, cut in cuts.of(node).items():
        for index in range(whole.shape[axis]):
            changed = random_feeds(model, seed=1)
            for source, read in zip(node.inputs, cut.reads, strict=True):
                if source is not None and source.name in feeds:
                    rows = slice(max(read.first(index), 0), max(read.stop(index + 1), 0)) if read else slice(None)
                    where = (*[slice(None)] * (read.axis if read else 0), rows)
                    changed[source.name][where] = feeds[source.name][where]
            np.testing.assert_allclose(run(None, changed)[0].take(index, axis), whole.take(index, axis), atol=1e-5)


def test_a_size_that_the_caller_chooses_has_no_cut():
    cuts = cuts_of(graph("float[4,6] x, int64[1] axes", "ReduceSum(x, axes)"))
    assert not cuts.of(cuts.graph[0])


def test_halos_add_up_through_a_region():
    cuts = cuts_of(CONVOLUTIONS)
    reads = by_name(Region.of(cuts, list(cuts.graph), 2).reads)
    assert reads == {"x": Dependency(2, stride=2, before=3, after=3, exact=False), "w": None}


def test_a_block_of_queries_needs_all_the_keys():
    cuts = cuts_of(ATTENTION)
    nodes = list(cuts.graph)
    assert by_name(Region.of(cuts, nodes[-3:], 2).reads) == {"q": Dependency(2), "k": None, "v": None}
    assert Region.of(cuts, nodes, 2) is None
    assert by_name(Region.of(cuts, nodes, 0).reads)["x"] == Dependency(0)


def test_four_axes_are_not_always_an_image():
    cuts = cuts_of(ATTENTION)
    layouts, scores = Layouts(cuts), cuts.graph[-2].outputs[0]
    assert not layouts.is_image(scores)
    assert layouts.of(scores)[:3] == ("samples", "heads", "queries")
    assert layouts.of(cuts.graph.inputs[0])[:2] == ("samples", "tokens")
    cuts = cuts_of(CONVOLUTIONS)
    assert Layouts(cuts).of(cuts.graph.outputs[0]) == IMAGE
