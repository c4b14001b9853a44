import lzma

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import netfit
from netfit import SettingError, formats
from netfit.analysis.estimate import Estimate
from netfit.analysis.job import prepare
from netfit.formats import Lowering, Model, Weights
from netfit.runtimes.ort.nchwc import local_block
from netfit.units import MIB
from tests.onnx import graphs
from tests.onnx.graphs import make, save

DENSE = "(float[N, 1024] x) => (float[N, ?] y) { y = MatMul(x, w) }"
AVX2 = {"channel_block": 8}


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    return formats.read(save(tmp_path_factory.mktemp("cnn"), graphs.convolutional("S", channels=64)))


def findings(estimate):
    return {finding.id: finding for finding in estimate.findings}


def growth(estimate, phase, level="peak"):
    return getattr(estimate.timeline.phases[phase], level).process - estimate.timeline.baseline_bytes


@pytest.mark.parametrize("device", ["cpu", "rtx-3060"])
def test_settings_passed_back_give_the_same_answer_whose_parts_add_up(cnn, device):
    options = {"input_shapes": "64x64,4x3x96x96", "graph_optimization_level": "2", "bound": "7"}
    first = netfit.estimate(cnn, device=device, batch=2, input="128x128", options=options).to_dict()
    assert netfit.estimate(cnn, device=device, **first["settings"]).to_dict() == first
    for phase in first["phases"].values():
        assert sum(phase["categories"].values()) == phase["peak"]["process"]
        assert min(phase["categories"].values()) >= 0
        assert phase["peak"]["requested"] <= phase["peak"]["reserved"]
    assert first["layers"][0]["flops"] == 2 * 64 * 27 * 128 * 128
    assert first["model"]["parameters"] == 64 * (27 + 2 * 576 + 10 + 4)


def test_the_second_run_jumps_by_the_memory_pattern_and_the_finding_names_the_cure(cnn):
    settings = {"batch": 8, "input": (224, 224)}
    default = netfit.estimate(cnn, **settings)
    plain = netfit.estimate(cnn, **settings, options={"enable_mem_pattern": False})
    assert growth(default, "steady") - growth(default, "first_run") > 100 * MIB
    assert growth(plain, "steady") == growth(plain, "first_run")
    assert "enable_mem_pattern=0 saves" in findings(default)["second-run-jump"].advice


def test_the_processor_decides_how_far_channels_are_padded(tmp_path):
    path = save(tmp_path, graphs.convolutional("256", channels=24))
    narrow, wide = (netfit.estimate(path, options={"channel_block": block}).timeline for block in (8, 16))
    assert [each.layer_bytes[0]["activations"] // (4 * 256 * 256) for each in (narrow, wide)] == [24, 32]
    (tmp_path / "cpuinfo").write_text("flags : avx2 avx512f avx512dq\n")
    assert (local_block(tmp_path / "cpuinfo"), local_block(tmp_path / "absent")) == (16, 8)


def test_packing_holds_a_matrix_twice_while_loading():
    packed = netfit.estimate("zoo:alexnet", runtime="onnxruntime")
    stored = 4 * packed.replay.parameters
    assert 1.6 * stored < growth(packed, "load") < 2.0 * stored
    assert growth(packed, "load", "held") < 1.3 * stored
    assert "load-peak" in findings(packed)


def test_weights_that_are_also_inputs_are_left_as_they_are(tmp_path):
    model = make(DENSE.replace("x)", "x, float[1024, 2048] w)", 1), w=(1024, 2048))
    estimate = netfit.estimate(save(tmp_path, model))
    assert findings(estimate)["weights-as-inputs"].bytes == 8 * MIB
    assert "packed weights" not in {buffer.label for buffer in estimate.timeline.buffers}


def test_external_weights_are_resident_only_once_they_are_read(tmp_path):
    options = {"session.disable_prepacking": True}
    inside = save(tmp_path, make(DENSE, w=(1024, 2048)))
    beside = save(tmp_path, make(DENSE, w=(1024, 2048)), "beside.onnx", save_as_external_data=True)
    embedded, mapped = (netfit.estimate(path, options=options).timeline.phases for path in (inside, beside))
    assert (embedded["load"].peak.requested, mapped["load"].peak.requested) == (16 * MIB, 0)
    assert embedded["steady"].held.requested == mapped["steady"].held.requested
    assert netfit.estimate(beside).timeline.phases["load"].peak.requested == 16 * MIB  # Read in order to be packed.


def test_half_precision_halves_the_weights_on_a_gpu_and_not_on_the_cpu(tmp_path):
    path = save(tmp_path, make(DENSE.replace("float", "float16"), w=np.ones((1024, 1024), np.float16)))
    results = [netfit.estimate(path, device=device).to_dict() for device in ("cuda", "cpu")]
    assert [each["phases"]["steady"]["categories"]["weights"] for each in results] == [2 * MIB, 4 * MIB]
    assert results[0]["settings"]["precision"] == "fp16"
    assert "not been checked on a GPU" in results[0]["warnings"][0]


def test_rising_shapes_cost_more_than_the_largest_first(cnn):
    rising = netfit.estimate(cnn, input=(128, 128), options={"input_shapes": [(256, 256), (384, 384), (512, 512)]})
    falling = netfit.estimate(cnn, input=(512, 512), options={"input_shapes": [(384, 384), (256, 256), (128, 128)]})
    assert rising.peak_bytes > falling.peak_bytes
    finding = findings(rising)["shape-growth"]
    assert sum(size for _, size in finding.steps) == finding.bytes


def test_an_open_size_makes_a_lower_bound_until_it_is_bounded(tmp_path):
    path = save(tmp_path, graphs.detector())
    open_ended, bounded = netfit.estimate(path), netfit.estimate(path, options={"bound": "kept:1000000"})
    assert open_ended.lower_bound
    assert "--set bound=kept:N" in open_ended.replay.unknown[0]
    assert not bounded.lower_bound
    assert bounded.peak_bytes - open_ended.peak_bytes > 22 * MIB


def test_the_tensors_of_subgraphs_count(tmp_path):
    layers = netfit.estimate(save(tmp_path, graphs.branching()), batch=1000).to_dict()["layers"]
    sizes = {layer["kind"]: layer["bytes"].get("activations") for layer in layers}
    assert (sizes["If"], sizes["Neg"], sizes["Loop"]) == (32_000, 5 * 16_000, 6 * 16_000)


def test_a_full_card_cuts_the_arena_s_regions_down_and_a_mere_budget_does_not():
    job = {"runtime": "onnxruntime", "batch": 384}
    on_card = netfit.estimate("zoo:resnet-50", device="rtx-3060", **job)
    assert on_card.timeline.floor_bytes <= on_card.need.likely <= on_card.budget_bytes < on_card.peak_bytes
    budgeted = netfit.estimate("zoo:resnet-50", device="rtx-4090", budget=on_card.budget_bytes, **job)
    assert budgeted.need == budgeted.peak
    too_large = netfit.estimate("zoo:resnet-50", device="rtx-3060", **job | {"batch": 1500})
    assert too_large.verdict == "does not fit"


def test_a_limit_that_the_arena_would_pass_never_fits(cnn):
    estimate = netfit.estimate(cnn, device="rtx-3060", input=(512, 512), options={"gpu_mem_limit": "32MiB"})
    assert not estimate.fits()
    assert "over gpu_mem_limit" in estimate.replay.unknown[0]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"gpu_mem_limit": "1GiB"}}, "only the CUDA provider"),
        ({"options": {"bound": "nothing:5"}}, "no node makes a tensor called 'nothing'"),
        ({"options": {"bound": "many"}}, "write it like"),
        ({"options": {"input_shapes": 5}}, "give a list"),
        ({"options": {"graph_optimization_level": "most"}}, "ORT_ENABLE_ALL"),
        ({"precision": "bf16"}, "use fp16 or fp32"),
        ({"mode": "train"}, "inference only"),
    ],
)
def test_bad_settings_are_refused(cnn, keywords, message):
    with pytest.raises(SettingError, match=message):
        netfit.estimate(cnn, input=(8, 8), **keywords)


@pytest.mark.parametrize("device", ["cpu", "rtx-3060"])
@pytest.mark.parametrize("spec", [(96, 96), {"x": (4, 3, 96, 96)}])
def test_every_step_of_every_knob_and_scale_can_be_estimated(cnn, device, spec):
    job = prepare(cnn, device=device, batch=4, input=spec)
    knobs = job.runtime.knobs(job.model, job.settings)
    changes = [step.changes for knob in knobs for step in knob.steps]
    changes += [scale.changes(scale.values[-1]) for scale in job.runtime.scales(job.model, job.settings)]
    assert all(Estimate(job.changed(each)).peak_bytes > 0 for each in changes)
    own = {"enable_cpu_mem_arena"} if device == "cpu" else {"gpu_mem_limit", "cudnn_conv_algo_search", "precision"}
    assert {knob.name for knob in knobs} >= {"enable_mem_pattern", "arena_extend_strategy", "batch", *own}


def test_only_what_the_model_leaves_free_can_vary(tmp_path):
    text = "(float[N, 4, 4] x) => (float[1, 16] y) { y = Reshape(x, flat) }"
    fixed = prepare(save(tmp_path, make(text, flat=graphs.integers(1, 16))))
    assert list(fixed.scales) == ["concurrency", "workers"]
    text = "(float[N, T] x) => (float[N, T] y) { s = Shape<start = 1>(x)  p = Slice(w, zero, s)  y = Add(x, p) }"
    positions = prepare(save(tmp_path, make(text, w=512, zero=graphs.integers(0))), input=(100,))
    tokens = positions.runtime.scales(positions.model, positions.settings)[1]
    assert (tokens.values[0], tokens.value, tokens.values[-1]) == ((8,), (100,), (512,))


def test_the_printed_lines_make_the_session_that_they_describe(cnn):
    job = prepare(cnn, input=(8, 8))
    changes = {"enable_mem_pattern": False, "graph_optimization_level": "ORT_ENABLE_BASIC"}
    after = job.changed({**changes, "session.disable_prepacking": True})
    scope = {}
    exec("\n".join(job.runtime.instructions(cnn, job.settings, after.settings)), scope)
    options = scope["session"].get_session_options()
    assert not options.enable_mem_pattern
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert options.get_session_config_entry("session.disable_prepacking") == "1"


def test_a_real_run_goes_through_each_input(tmp_path, monkeypatch):
    job = prepare(save(tmp_path, graphs.transformer()), input=(5,), options={"input_shapes": "9,2x7"})
    fed, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *given: fed.append(run(*given)[0].shape[:2]))
    real = job.runtime.real_run(job.model, job.settings)
    real.load()
    for _ in range(real.warm_up_runs):
        real.step()
    assert fed == [(1, 5)] * 3 + [(1, 9)] * 2 + [(2, 7)] * 2


def test_a_model_that_onnx_runtime_refuses_is_reported_with_the_cause(tmp_path):
    job = prepare(save(tmp_path, make("(float[N, 3] x) => (float[N, 3] y) { y = local.Odd(x) }")))
    with pytest.raises(netfit.FileError, match=r"could not load it \(Fatal error: local:Odd.* registered"):
        job.runtime.real_run(job.model, job.settings).load()


@pytest.mark.parametrize("name", ["inception_v3_299", "resnet18_224", "unet_256"])
def test_cntk_s_own_exports_match_their_measurements(truth, truth_rows, tmp_path, name):
    """Those files behave as graphs whose weights are also inputs, and their runs count importing numpy.random."""
    (tmp_path / "net.model").write_bytes(lzma.decompress((truth / "cntk/models" / f"{name}.model.xz").read_bytes()))
    network = formats.to_onnx(formats.read(tmp_path / "net.model"), Lowering(Weights.RANDOM))
    network.graph.inputs.extend(each for each in network.graph.initializers.values() if each.dtype == ir.DataType.FLOAT)
    model = Model(name, "onnx", network)
    for row in (row for row in truth_rows("cntk/ort.jsonl") if row["model"] == name):
        estimate = netfit.estimate(model, batch=row["batch"], options=AVX2 | {"intra_op_num_threads": row["threads"]})
        assert growth(estimate, "load") == pytest.approx(row["load_peak_bytes"], rel=0.05, abs=2 * MIB)
        assert growth(estimate, "steady", "held") + 8 * MIB == pytest.approx(row["steady_bytes"], rel=0.05)


def test_darknet_53_at_1504_jumps_twice_as_it_was_measured_to(truth, tmp_path):
    """Held after load, run 1 and run 2 on one thread: 531, 1,223 and 1,773 MiB for netfit's export of this network,
    and 361, 1,059 and 1,652 MiB for another program's, whose load left less.
    """
    text = (truth / "darknet/models/darknet53.cfg").read_text()
    (tmp_path / "folded.cfg").write_text(text.replace("batch_normalize=1", ""))
    settings = {"runtime": "onnxruntime", "batch": 1, "input": (1504, 1504), "options": {"intra_op_num_threads": 1}}
    estimate = netfit.estimate(tmp_path / "folded.cfg", **settings)
    load, first, steady = (phase.held.process / MIB for phase in estimate.timeline.phases.values())
    assert (load, first, steady) == pytest.approx((531, 1223, 1773), rel=0.07)
    assert (first - load, steady - first) == pytest.approx((1059 - 361, 1652 - 1059), rel=0.02)
    assert estimate.range_bytes[0] < 1652 * MIB < estimate.range_bytes[1]


def test_the_range_of_a_tower_of_equal_kernels_holds_both_of_its_measured_outcomes():
    estimate = netfit.estimate("zoo:leela-20x256", runtime="onnxruntime", options={"intra_op_num_threads": 1})
    low, high = (size - estimate.timeline.baseline_bytes for size in estimate.range_bytes)
    assert 170 * MIB < low < 202 * MIB < 377 * MIB < high


def test_the_range_of_a_network_of_mixed_kernels_stays_narrow():
    estimate = netfit.estimate("zoo:resnet-50", runtime="onnxruntime")
    assert max(estimate.replay.tolerance) <= 0.15


def test_inception_makes_no_jump_on_its_first_run():
    estimate = netfit.estimate("zoo:inception-v3", runtime="onnxruntime")
    assert growth(estimate, "first_run") - growth(estimate, "load", "held") < 40 * MIB


@pytest.mark.parametrize("node", ["LRN<size = 3>(u)", "Where(flags, u, x)"])
def test_scratch_rules_take_an_operand_whose_shape_is_unknown(tmp_path, node):
    text = (
        f"(float[1, 4, 8, 8] x, bool[1, 4, 8, 8] flags) => (float[?] y) {{ u = local.Odd(x)  v = {node}  y = Neg(v) }}"
    )
    assert netfit.estimate(save(tmp_path, make(text))).lower_bound
