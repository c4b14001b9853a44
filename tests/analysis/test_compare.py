import pytest

import netfit


def test_squeezenet_has_fewer_weights_and_needs_more():
    models = ["zoo:squeezenet-1.0", "zoo:caffenet", "zoo:squeezenet-1.1"]
    comparison = netfit.compare(models, device="cuda", batch=10)
    first, caffenet, second = (each.peak_bytes for each in comparison.estimates)
    assert first > caffenet > second
    [finding] = (each for each in comparison.findings if each.id == "fewer-weights-more-memory")
    assert finding.bytes == first - caffenet
    assert "squeezenet-1.0 has 49x fewer weights than caffenet" in finding.message
    assert "because of activations" in finding.message


def test_inception_takes_gigabytes_where_alexnet_does_not():
    options = {"threads": 32, "mkl_kernels": "generic"}
    comparison = netfit.compare(["zoo:alexnet", "zoo:inception-v3"], runtime="cntk", options=options)
    growth = [(each.peak_bytes - each.timeline.baseline_bytes) / (1 << 30) for each in comparison.estimates]
    assert growth == pytest.approx([0.8, 4.8], rel=0.05)
    assert "because of workspace" in comparison.findings[0].message
    assert "set_max_num_cputhreads" in str(comparison)


def test_runtimes_side_by_side_share_the_model_and_the_device_and_take_their_own_options():
    options = {"mkl_kernels": "avx2", "enable_mem_pattern": False}
    comparison = netfit.compare("zoo:alexnet", runtime="cntk,onnxruntime", options=options)
    cntk, ort = (each.job for each in comparison.estimates)
    assert comparison.labels == ["cntk", "onnxruntime"]
    assert (ort.model.format, ort.settings.device.name) == (cntk.model.format, cntk.settings.device.name)
    cntk_options, ort_options = (each.settings_dict()["options"] for each in comparison.estimates)
    assert (cntk_options["mkl_kernels"], ort_options["enable_mem_pattern"]) == ("avx2", False)


def test_the_same_model_twice():
    comparison = netfit.compare(["zoo:yolov3-tiny"] * 2)
    assert comparison.labels == ["yolov3-tiny (1)", "yolov3-tiny (2)"]
    assert [finding.id for finding in comparison.findings] == ["about-the-same"]


@pytest.mark.parametrize(
    ("models", "settings", "message"),
    [
        (["zoo:caffenet"], {}, "two or more"),
        (["zoo:caffenet", "zoo:yolov3"], {"options": {"nonsense": 1}}, "no option 'nonsense'"),
        (["zoo:caffenet", "zoo:yolov3"], {"bacth": 1}, "Did you mean batch"),
    ],
)
def test_refusals(models, settings, message):
    with pytest.raises(netfit.SettingError, match=message):
        netfit.compare(models, **settings)
