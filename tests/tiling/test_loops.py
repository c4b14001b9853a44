import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from netfit import formats
from netfit.formats.onnx import writer
from netfit.formats.onnx.inputs import Inputs
from netfit.tiling.analysis.cuts import used_results
from netfit.tiling.loops import Tiler
from netfit.tiling.loops.emitter import fresh_names
from netfit.tiling.loops.partition import Choice
from netfit.tiling.loops.probes import Probes
from netfit.tiling.loops.recipes import make_recipe
from netfit.tiling.loops.scans import ScanWriter
from netfit.tiling.loops.spans import Figures, Span
from netfit.tiling.loops.windows import Window
from tests.tiling.cases import CASES, IDS, graph, random_feeds, session
from tests.tiling.random_graphs import random_graph


def tiler_of(proto, folder, **sizes):
    onnx.save(proto, folder / "original.onnx")
    model = formats.read(folder / "original.onnx").network
    return Tiler(model, Inputs(model.graph).bind(None, {name: (size,) for name, size in sizes.items()}), {})


def written(tiled, folder):
    writer.write(tiled.model.clone(), folder / "tiled.onnx", force=True)
    return onnx.load(folder / "tiled.onnx")


def assert_equal(original, rewritten, *sizes):
    sessions = session(original), session(rewritten)
    for each in sizes or [{}]:
        feeds = random_feeds(original, **each)
        for expected, found in zip(*(one.run(None, feeds) for one in sessions), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)


def weights_of(graph):
    inner = (weights_of(each.g) for node in graph.node for each in node.attribute if each.HasField("g"))
    return [*(each.name for each in graph.initializer if each.name[0] == "w"), *(name for one in inner for name in one)]


def check_random_graph(seed, folder):
    """Returns the loops that were written."""
    original, sizes = random_graph(seed)
    tiler, loops = tiler_of(original, folder, **sizes), []
    for limit in (tiler.partitioner.peak // 2, 1):
        tiled = tiler.tile(limit)
        rewritten = written(tiled, folder)
        others = [
            {name: change(size) for name, size in sizes.items()} | tiled.fixed
            for change in (lambda size: size + 3, lambda size: 2 * size + 1, lambda size: size * 3 // 4 + 1)
        ]
        assert_equal(original, rewritten, sizes, *others[: 3 * bool(sizes)])
        assert [each.name for each in rewritten.graph.output] == [each.name for each in original.graph.output]
        assert tiled.fixed or rewritten.graph.input == original.graph.input
        assert len(weights_of(rewritten.graph)) == len(set(weights_of(rewritten.graph)))
        loops += tiled.loops
    return loops


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_equals_its_original_at_every_size_it_takes(seed, tmp_path):
    assert check_random_graph(seed, tmp_path)


@pytest.mark.parametrize(("inputs", "node", "axes"), CASES, ids=IDS)
def test_an_operator_run_on_windows_makes_its_whole_result(inputs, node, axes):
    original = graph(inputs, node)
    for axis in map(int, axes):
        model = ir.from_proto(original)
        probes, nodes = Probes(model, Inputs(model.graph).bind(), {}), list(model.graph)
        window = Window.of(probes.given.cuts, nodes, axis)
        if window is None:
            assert probes.given.cuts.of(nodes[0])[axis].positional
        elif window.wiring().slices and window.length >= sum(window.halo) + 2 * window.region.grain:
            span = Span(0, 0, axis, Figures(*[1] * len(Figures._fields)), [0])
            recipe, _ = make_recipe(Choice(span, window.region.grain, 0, None), nodes, probes)
            ScanWriter(model.graph, nodes, recipe, fresh_names(model)).write()
            model.graph.sort()
            assert recipe.trips > 1
            assert used_results(nodes[0])[0].graph is not model.graph
            assert_equal(original, ir.to_proto(model))


def widening(inputs, body, opset=17, outputs="y"):
    """`body` has the weights `wide`, which makes 8 values into 512, and `narrow`."""
    random = np.random.default_rng(0)
    shapes = {"wide": (8, 512), "narrow": (512, 8)}
    weights = [numpy_helper.from_array(random.random(shape, np.float32) / 9, name) for name, shape in shapes.items()]
    return graph(inputs, body, opset, outputs, weights)


BLOCK = "a = MatMul(x, wide)  b = Tanh(a)  y = MatMul(b, narrow)"


def test_free_dimensions_stay_free_down_to_one(tmp_path):
    original = widening("float[batch,tokens,8] x", BLOCK)
    tiled = tiler_of(original, tmp_path, batch=6, tokens=50).tile(1)
    assert tiled.loops
    assert not tiled.fixed
    sizes = [{"batch": batch, "tokens": tokens} for batch, tokens in ((1, 1), (1, 301), (37, 2))]
    assert_equal(original, written(tiled, tmp_path), *sizes)


def test_a_dimension_that_the_cut_depends_on_is_fixed(tmp_path):
    body = """s = Shape(x)  f = Reshape(x, [-1,8])  a = MatMul(f, wide)  b = Tanh(a)
    lead = Slice(s, [0], [2])  t = Concat<axis=0>(lead, [512])  c = Reshape(b, t)  y = MatMul(c, narrow)"""
    original = widening("float[batch,tokens,8] x", body)
    tiled = tiler_of(original, tmp_path, batch=1, tokens=200).tile(1)
    assert tiled.fixed == {"batch": 1}
    assert_equal(original, written(tiled, tmp_path), {"batch": 1, "tokens": 77})
    with pytest.raises(Exception, match="invalid dimensions"):
        session(written(tiled, tmp_path)).run(None, random_feeds(original, batch=2, tokens=200))


def test_a_joined_tensor_declares_no_shape_for_a_runtime_to_plan_by(tmp_path):
    original = widening("float[tokens,8] x", BLOCK.replace("y =", "n =") + "  y = Softmax<axis=0>(n)")
    declared = written(tiler_of(original, tmp_path, tokens=200).tile(1), tmp_path).graph.value_info
    assert [each.type.tensor_type.HasField("shape") for each in declared if each.name == "n"] == [False]


def test_the_oldest_opset_is_tiled(tmp_path):
    original = widening("float[tokens,8] x", BLOCK, opset=11)
    tiled = tiler_of(original, tmp_path, tokens=203).tile(1)
    assert (len(tiled.loops), tiled.fixed) == (1, {})
    assert_equal(original, written(tiled, tmp_path), {"tokens": 203}, {"tokens": 500})


def test_a_branch_still_reads_what_a_loop_makes(tmp_path):
    branch = "g () => (float[tokens,8] {0}) {{ {0} = {1}(n) }}".format
    body = f"""a = MatMul(x, wide)  b = Tanh(a)  n = MatMul(b, narrow)  m = ReduceMax<keepdims=0>(x)  c = Cast<to=9>(m)
    y = If<then_branch={branch("p", "Neg")}, else_branch={branch("q", "Abs")}>(c)"""
    original = widening("float[tokens,8] x", body)
    tiled = tiler_of(original, tmp_path, tokens=200).tile(1)
    assert tiled.loops
    assert_equal(original, written(tiled, tmp_path), {"tokens": 200}, {"tokens": 33})


def test_a_long_sample_gets_loops_inside_the_loop_over_samples(tmp_path):
    original, sizes = random_graph(7)
    tiled = tiler_of(original, tmp_path, batch=24, tokens=300).tile(1)
    assert any(node.op_type == "Scan" for body in tiled.model.graph.subgraphs() for node in body)
    assert_equal(original, written(tiled, tmp_path), {"batch": 3, "tokens": sizes["tokens"]} | tiled.fixed)
