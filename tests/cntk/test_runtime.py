import itertools
import lzma
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import netfit
from netfit.formats.cntk.network import Dynamic, Tensor
from netfit.memory import Category, Phase
from netfit.runtimes.cntk import matrix_pool
from netfit.runtimes.cntk.cpu import CntkRole
from netfit.runtimes.cntk.options import CAP
from netfit.runtimes.cntk.process import VALUES
from netfit.units import GIB, MIB
from tests.cntk.writer import BATCH, STEPS, Graph, Zeros, recurrent_network, values

JUMP = {"threads": 32, "mkl_kernels": "generic"}


def held(model, options=None, **settings):
    """Bytes at the end, by label."""
    timeline = netfit.estimate(model, options={"threads": 4} | (options or {}), **settings).timeline
    sizes = Counter()
    for buffer in timeline.live_at(timeline.phases[Phase.STEADY].end_moment):
        sizes[buffer.label] += buffer.size
    return sizes


def growth(estimate):
    return estimate.peak_bytes - estimate.timeline.baseline_bytes


@pytest.fixture
def convolution(tmp_path):
    """One convolution on a 20x20 image."""

    def save(channels=16, filters=24, size=3, side=20, **more):
        g = Graph()
        x = g.input(side, side, channels)
        return g.save(tmp_path / "a.model", g.convolution(x, values(filters, channels, size, size), **more))

    return save


def test_the_first_run_jump_and_its_cure():
    alexnet, inception = (
        netfit.estimate(f"zoo:{n}", runtime="cntk", options=JUMP) for n in ("alexnet", "inception-v3")
    )
    assert growth(alexnet) == pytest.approx(802 * MIB, rel=0.02)
    assert growth(inception) == pytest.approx(4935 * MIB, rel=0.02)
    findings = {finding.id: finding for finding in inception.findings}
    jump, buffers = findings["first-run-jump"], findings["mkl-thread-buffers"]
    assert sum(size for _, size in jump.steps) == jump.bytes > 4.6 * GIB
    assert "145 MiB a thread" in buffers.message
    assert all("set_max_num_cputhreads(1)" in finding.advice for finding in (jump, buffers))
    cured = netfit.estimate("zoo:inception-v3", runtime="cntk", options=JUMP | {"threads": 1})
    assert growth(cured) == pytest.approx(444 * MIB, rel=0.03)


def test_alexnets_first_run_hides_under_its_load_peak():
    estimate = netfit.estimate("zoo:alexnet", runtime="cntk", options={"threads": 8})
    assert estimate.timeline.peak_phase is Phase.LOAD
    assert growth(estimate) == pytest.approx(447 * MIB, rel=0.01)
    assert "seems to take nothing" in next(each.message for each in estimate.findings if each.id == "load-peak")


def test_onnx_runtime_makes_no_such_jump():
    estimate = netfit.estimate("zoo:inception-v3", runtime="onnxruntime", options={"intra_op_num_threads": 32})
    phases = estimate.timeline.phases
    assert phases[Phase.STEADY].peak.process - phases[Phase.LOAD].held.process < 50 * MIB
    assert growth(estimate) < 300 * MIB


def test_generic_kernels_grow_with_threads_and_not_the_batch(convolution):
    unrolled = 4 * 9 * 16 * 400
    assert held(convolution(), batch=5)[CntkRole.UNROLLED] == 4 * unrolled
    assert held(convolution(), {"threads": 7, CAP: 1})[CntkRole.UNROLLED] == 7 * unrolled
    assert held(convolution(size=1))[CntkRole.UNROLLED] == 0
    assert held(convolution(size=1, stride=2))[CntkRole.UNROLLED] == 4 * 4 * 16 * 100
    # The first layer needs no gradient of its input, so there is one more set, with partial sums of the kernel.
    assert held(convolution(), batch=2, mode="train")[CntkRole.UNROLLED] == 4 * (2 * unrolled + 4 * 9 * 16 * 24)


def test_avx2_kernels_copy_what_is_in_blocks_of_eight(convolution):
    avx2 = {"mkl_kernels": "avx2"}
    assert held(convolution(), avx2, batch=5)[CntkRole.COPIES] == 4 * (9 * 16 * 24 + 5 * 400 * (16 + 24))
    assert held(convolution(channels=3), avx2)[CntkRole.COPIES] == 4 * (9 * 3 * 24 + 400 * 24)
    odd = held(convolution(filters=20), avx2)
    assert (odd[CntkRole.COPIES], odd[CntkRole.UNROLLED]) == (0, 4 * 4 * 9 * 16 * 400)


def test_index_tables_ignore_the_batch(convolution):
    assert held(convolution(), batch=9)[CntkRole.TABLES] == 16 * 24 * 400 + 12 * 9 * (9 * 16)


def test_uneven_padding_unrolls_the_minibatch_up_to_the_cap(convolution):
    assert held(convolution(size=2), batch=5)[CntkRole.SHARED] == 4 * 5 * 400 * (4 * 16 + 24)
    assert held(convolution(size=2), {CAP: 1}, batch=5)[CntkRole.SHARED] == 4 * 400 * 4 * 16
    capped = convolution(size=2, maxTempMemSizeInSamples=2)
    assert held(capped, batch=5)[CntkRole.SHARED] == 4 * 2 * 400 * (4 * 16 + 24)
    assert held(capped, {CAP: 0}, batch=5)[CntkRole.SHARED] == 4 * 5 * 400 * (4 * 16 + 24)


def test_a_chain_shares_two_matrices_and_training_keeps_what_gradients_read(tmp_path):
    g = Graph()
    x = g.op("Plus", g.input(1000), g.parameter(values(1)))
    for _ in range(10):
        x = g.op("Tanh", g.op("Negate", x))
    model = g.save(tmp_path / "a.model", x)
    assert held(model, batch=3)[VALUES] == (2 + 1) * 12000
    assert 11 * 12000 < held(model, batch=3, mode="train")[VALUES] < 16 * 12000


def test_a_loop_keeps_every_step_of_every_member(tmp_path):
    g, state = recurrent_network(hidden=6)
    model = g.save(tmp_path / "a.model", state)
    assert held(model, {"sequence_length": 50}, batch=2)[VALUES] == 6 * (4 * 6 * 100)


def test_an_embedding_of_sparse_input_has_a_sparse_gradient(tmp_path):
    g = Graph()
    words = g.input(100_000, dynamic=(STEPS, BATCH), is_sparse=True)
    sizes = held(g.save(tmp_path / "a.model", g.op("Times", g.parameter(Zeros((100_000, 8))), words)), mode="train")
    assert sizes[VALUES] + sizes["input"] < 1000


@pytest.mark.parametrize(
    ("optimizer", "momentum", "copies"),
    [("sgd", 0, 0), ("sgd", 0.9, 1), ("adam", 0, 2), ("rmsprop", 0, 3), ("none", 0.9, 0)],
)
def test_learner_state(convolution, optimizer, momentum, copies):
    sizes = held(convolution(), {"momentum": momentum}, mode="train", optimizer=optimizer)
    assert sizes["learner state"] == copies * sizes["weights"]


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 30), st.integers(0, 9)), max_size=25))
def test_the_pool_equals_a_plain_search(spans):
    requests = [
        matrix_pool.Request(Tensor((size,), Dynamic.BATCH), Category.ACTIVATIONS, 0, first, first + length)
        for size, first, length in spans
    ]
    expected = []
    for new in sorted(requests, key=lambda request: -request.tensor.elements):
        free = [users for users in expected if all(old.last < new.first or new.last < old.first for old in users)]
        free[-1].append(new) if free else expected.append([new])
    assert matrix_pool.share(requests, 40) == expected


def test_a_gpu_autotunes_on_the_second_minibatch_within_the_cap_and_the_card():
    def estimate(**more):
        return netfit.estimate("zoo:vgg-16", runtime="cntk", batch=16, **{"device": "cuda"} | more)

    def search(answer):
        return answer.peak_bytes - answer.timeline.phases[Phase.FIRST_RUN].held.process

    free = estimate()
    assert free.timeline.peak_phase is Phase.STEADY
    assert "max_temp_mem_size_in_samples=1" in next(each.advice for each in free.findings if each.id == "autotuning")
    assert any("not measured" in phrase for phrase in free.replay.modelled)
    assert free.host.peak.likely > 4 * free.replay.parameters
    capped = estimate(options={CAP: 1})
    assert (
        max(b.size for b in capped.timeline.buffers if b.label == CntkRole.SEARCH) == 4 * 64 * 224 * 224 < search(free)
    )
    crowded = estimate(device="v100-16gb", in_use="13GiB")
    assert 0 < search(crowded) < search(free)
    assert crowded.peak_bytes < crowded.budget_bytes
    assert crowded.fits()


def test_a_gpu_never_tunes_a_free_input(convolution):
    sizes = netfit.estimate(convolution(side=-3), input=(64, 64), device="cuda").timeline.phases
    assert sizes[Phase.STEADY].peak == sizes[Phase.FIRST_RUN].held


@pytest.mark.parametrize(("mode", "device"), list(itertools.product(("infer", "train"), ("cpu", "cuda"))))
def test_settings_give_the_same_answer_back(convolution, mode, device):
    first = netfit.estimate(convolution(), mode=mode, device=device, input=(30, 40), batch=3)
    assert netfit.estimate(convolution(), device=device, **first.settings_dict()).to_dict() == first.to_dict()


def test_another_precision_is_refused_and_dilation_warns(convolution):
    with pytest.raises(netfit.SettingError, match="type that it was saved in"):
        netfit.estimate(convolution(), precision="fp16")
    assert "only on a GPU" in netfit.estimate(convolution(dilation=(2, 2, 1))).warnings[0]


def test_knobs_scales_and_instructions():
    job = netfit.estimate("zoo:alexnet", runtime="cntk", batch=4, options={"threads": 40}).job
    knobs = {knob.name: [step.value for step in knob.steps] for knob in job.runtime.knobs(job.model, job.settings)}
    assert knobs == {"threads": [38, 36, 34, *range(32, 0, -1)], CAP: [1], "batch": [3, 2, 1]}
    assert [scale.name for scale in job.runtime.scales(job.model, job.settings)] == ["batch", "threads"]
    after = job.changed({"threads": 2, CAP: 1, "batch": 2}).settings
    lines = job.runtime.instructions(job.model, job.settings, after)
    assert len(lines) == 3
    for line in lines:
        compile(line, "instruction", "exec")


def test_every_size_on_the_input_scale_can_be_used():
    job = netfit.estimate("zoo:inception-v3").job
    scale = next(scale for scale in job.runtime.scales(job.model, job.settings) if scale.name == "input")
    assert scale.value in scale.values
    assert job.changed(scale.changes(scale.values[0])).settings.input == (3, 75, 75)


def test_fit_turns_the_threads_down():
    answer = netfit.fit("zoo:inception-v3", budget="1GiB", options=JUMP).to_dict()
    assert answer["fits"]
    assert 1 < answer["best"]["settings"]["options"]["threads"] <= 4


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("alexnet", 58297732), ("inception-v3", 21793764), ("resnet-50", 25557032), ("vgg-16", 138357544)],
)
def test_zoo_parameters(name, parameters):
    assert netfit.estimate(f"zoo:{name}", runtime="cntk").replay.parameters == parameters


@pytest.mark.parametrize(("name", "stem"), [("inception-v3", "inception_v3_299"), ("resnet-50", "resnet50_224")])
def test_the_zoo_gives_the_measured_graphs_figures(truth, truth_rows, tmp_path, name, stem):
    path = tmp_path / "a.model"
    path.write_bytes(lzma.decompress((truth / f"cntk/models/{stem}.model.xz").read_bytes()))
    model = netfit.estimate(path).job.model
    for row in (row for row in truth_rows("cntk/memory.jsonl") if row["model"] == stem):
        options = {"threads": row["threads"], "mkl_kernels": row["mkl_kernels"], "momentum": 0.9}
        settings = {"mode": row["mode"][:5], "batch": row["batch"], "options": options, "runtime": "cntk"}
        ours, theirs = netfit.estimate(f"zoo:{name}", **settings), netfit.estimate(model, **settings)
        assert ours.peak_bytes == theirs.peak_bytes
        assert growth(ours) == pytest.approx(row["peak_bytes"], rel=0.05)
        assert ours.peak.low <= row["peak_bytes"] + row["import_rss_bytes"] <= ours.peak.high


def test_a_zoo_model_is_named_as_in_the_other_formats():
    assert netfit.estimate("zoo:alexnet", runtime="cntk").to_dict()["model"]["name"] == "alexnet"
