import gzip
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import netfit
from netfit import limits
from netfit.errors import FileError
from netfit.formats.darknet.reader import KINDS
from tests.darknet.cfgs import DETECTOR, cfg, conv, estimate, model, requested


def first_op(*sections):
    read = model(cfg(*sections))
    return read.network.layers[-1].op, " ".join(read.warnings)


@pytest.mark.parametrize(
    ("save", "warning"),
    [
        (lambda text: text.replace("\n", "\r\n").encode(), None),
        (lambda text: text.replace("=", "\t= ").replace("\n", "  \n\n").rstrip().encode(), None),
        (lambda text: ("# caf\xe9\n; note\n" + text).encode("latin-1"), None),
        (lambda text: text.replace("filters=7", "filters=7 #3*(2+5), once").encode(), None),
        (lambda text: text.replace("[convolutional]", "[conv]").replace("[net]", "[network]").encode(), None),
        (lambda text: text.replace("\n", "\r").encode(), "CR line ends"),
        (lambda text: text.encode("utf-8-sig"), "byte-order mark"),
        (lambda text: text.encode("utf-16"), "UTF-16"),
        (lambda text: gzip.compress(text.encode()), "gzip"),
        (lambda text: text.replace("[convolutional]", "[Convolutional]").encode(), "does not know it as written"),
        (lambda text: text.replace("[route]", "[route] # join").encode(), "comment after its name"),
        (lambda text: re.sub("=(.*)", r'="\1"', text).encode(), "quotes"),
        (lambda text: text.upper().encode(), "as written"),
        (lambda text: text.replace("=", "\u00a0=").encode(), "U+00A0"),
        (lambda text: text.replace("-1", "\u22121").encode(), "U+2212"),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, save, warning):
    path = tmp_path / "mod\u00e8le 1.CFG"
    path.write_bytes(save(DETECTOR))
    answer = netfit.estimate(path, mode="train", options={"cudnn_workspace": 0})
    assert requested(answer) == requested(estimate(DETECTOR, mode="train"))
    assert warning in " ".join(answer.warnings) if warning else not answer.warnings


def test_the_first_of_two_keys_wins():
    op, said = first_op("convolutional filters=4 filters=9")
    assert op.filters == 4
    assert "test.cfg:10: filters is given twice" in said


@pytest.mark.parametrize(("text", "value"), [("3.9", 3), ("1,024", 1), ("16px", 16)])
def test_an_integer_is_its_leading_digits(text, value):
    op, said = first_op(f"convolutional filters={text}")
    assert op.filters == value
    assert f"reads {text} as {value}" in said


def test_a_decimal_comma_ends_the_number():
    op, said = first_op(conv(7), "yolo classes=2 random=1,5")
    assert op.random == 1
    assert "use a point for decimals" in said


def test_a_comma_in_a_comment_adds_a_source_to_a_route_and_nothing_to_a_mask():
    op, said = first_op(conv(4), conv(4), "route layers=-1#one,two")
    assert op.sources == (1, 0)
    assert "counts the commas" in said
    assert first_op(conv(7), "yolo classes=2 num=3 mask=1#one,two")[0].mask == (1,)


def test_a_comment_after_an_activation_makes_it_relu():
    op, said = first_op("convolutional activation=mish#best")
    assert op.activation == "relu"
    assert "Move the comment" in said


def test_a_misspelt_key_is_ignored_with_the_nearest_offered():
    op, said = first_op("convolutional filter=32 my_note=3")
    assert op.filters == 1
    assert said.endswith("Darknet ignores the key filter; did you mean filters?")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "has no sections"),
        ("batch=1\n[net]\n", ":1: 'batch=1' stands before the first section"),
        ("[convolutional]\n", ":1: the first section is [convolutional]"),
        (cfg(), "no layer follows"),
        (cfg(conv(4)) + "[convolu", "cut short"),
        (cfg(conv(4)) + "filt", "cut short"),
        (cfg(conv(4)) + "\0\0\0", "zero bytes"),
        (cfg(conv(4)) * 2, "a second [net]"),
        (cfg(conv(4), "route layers=140"), ":15: route refers to layer 140, but only 1 come before it"),
        (cfg(conv(4), "shortcut from=-3"), "refers to layer -3"),
        (cfg(conv(4), "route"), "has no layers= line"),
        (cfg(conv(4), "route layers=0 groups=2 group_id=2"), "give 0 to 1"),
        (cfg(conv(4, "stride=0")), "stride=0 is not allowed"),
        (cfg(conv("many")), "filters=many is not allowed"),
        (cfg(conv("9" * 5000)), "past the limit"),
        (cfg(conv(4), "route layers=" + "0," * 5000), "past the limit"),
        (cfg(conv(4), "shortcut from=0 weights_type=per_chanel"), "Did you mean per_channel?"),
        (cfg(conv(4), conv(8, "share_index=0")), "check its share_index"),
        (cfg(conv(4), net="width=8 height=8 channels=3 subdivisions=0"), "subdivisions=0 is not allowed"),
        (cfg(conv(4), net="inputs=8"), "needs an image"),
        (cfg(conv(4, "size=11 pad=0")), "leaves nothing of its 3x8x8 input"),
        (cfg(*["upsample stride=100000"] * 2), "past the limit on sizes"),
        (DETECTOR.replace("width=64", "width=66"), "multiples of 4, the network's stride: width=64 and height="),
        ("[net]\n" + "[empty]\n" * (limits.LAYERS + 1), "layers, past the limit"),
        ("[net]" + "\n" * (1 << 20), "lines, past the limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_broken_file_is_refused_with_its_cause(text, message):
    with pytest.raises(FileError) as refusal:
        estimate(text)
    assert message in str(refusal.value)
    assert str(refusal.value).startswith("test.cfg")


def test_a_cfg_without_a_size_asks_for_one_and_takes_it():
    text = cfg(conv(4), net="channels=3")
    with pytest.raises(netfit.NetfitError, match="--input"):
        estimate(text)
    assert estimate(text, input=(5, 6)).replay.layers[0].shape == (1, 4, 5, 6)


def test_an_unknown_layer_is_named_and_makes_the_total_a_lower_bound():
    answer = estimate(cfg(conv(4), "convolutonal", conv(4), "mystery", "yolo classes=1"), device="rtx-3060")
    assert answer.lower_bound
    assert answer.verdict == "unknown"
    misspelt, mystery, rest = answer.replay.unknown
    assert "Did you mean convolutional?" in misspelt
    assert "[mystery]" in mystery
    assert "layers 2 and 4 depend" in rest
    assert [layer.shape for layer in answer.replay.layers] == [(1, 4, 8, 8), None, None, None, None]


def test_warnings_are_capped():
    assert len(model(cfg(*(f"convolutional filters={n}.5" for n in range(1, 100)))).warnings) == 21


KEYS = "filters size stride pad padding groups layers from output hidden classes num mask random antialiasing xnor"
KEYS += " share_index stopbackward batch_normalize reverse bottleneck peephole yolo_layer maxpool_depth"
LINES = st.builds(
    "{}={}".format, st.sampled_from(KEYS.split()), st.sampled_from(["1", "2", "-1", "0", "3", "-1,0", "x"])
)
SECTIONS = st.builds(lambda kind, lines: " ".join([kind, *lines]), st.sampled_from([*KINDS, "odd"]), st.lists(LINES))


@given(st.lists(SECTIONS, max_size=3), st.sampled_from(["cpu", "gtx-1060"]), st.sampled_from(["infer", "train"]))
def test_any_sections_give_a_refusal_or_an_answer_that_adds_up(sections, device, mode):
    try:
        answer = netfit.estimate(
            model(cfg(conv(6), *sections, conv(6), "yolo classes=1 random=1")), device=device, mode=mode
        )
    except netfit.NetfitError:
        return
    for phase in answer.to_dict()["phases"].values():
        assert sum(phase["categories"].values()) == phase["peak"]["process"]
        assert min(phase["categories"].values()) >= 0
