"""The content decides a file's format, and the wrong files that people pass are named."""

import contextlib
import gzip
import io
import os
import pickle
import struct
import tarfile
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from netfit import limits
from netfit.errors import FileError
from netfit.formats.detect import detect, refuse_wrong_weights

TEXTS = {
    "darknet": "[net]\nwidth=8\n\n[convolutional]\nfilters=2\n",
    "caffe": 'name: "net"\nlayer {\n  type: "ReLU"\n}\n',
    "leela-zero": "1\n0.5 -1e-3 2\n0 0\n",
}
WAYS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16, no mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: ("\n" * 70_000 + text).encode(),
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
DARKNET_WEIGHTS = struct.pack("<3iq", 0, 2, 5, 0) + bytes(400)
CAFFEMODEL = b"\x0a\x03net\xa2\x06\x06\x0a\x04conv"


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in names:
            archive.writestr(name, bytes(1000))
    return content.getvalue()


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def write(content, name="model"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return write


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", TEXTS)
def test_text_is_known_however_it_was_saved_and_named(save, name, way):
    for file in ("model", "Mon r\xe9seau.CFG", "net.onnx"):
        assert detect(save(WAYS[way](TEXTS[name]), file)) == name


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("# layer { in a comment\n" * 5000 + TEXTS["darknet"], "darknet"),
        ("# a licence\n" * 50_000 + TEXTS["caffe"], "caffe"),
        ("[ Network ]\n", "darknet"),
        ('force_backward: true Layer { type: "ReLU" }', "caffe"),
        ('test_iter: 1\nnet: "train.prototxt"\n', "caffe"),
        ("layers <\n>", "caffe"),
        (b"\x08\x08\x12\x07pytorch", "onnx"),
        (b"\x08\x01\x12\x0d\x0a\x07version", "cntk"),
        (b"ktnc\0\0\0\0", "cntk"),
        ("BCN".encode("utf-16-le"), "cntk"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_the_content_decides(save, content, name):
    assert detect(save(content, "net.model")) == name


@pytest.mark.parametrize(("file", "name"), [("a.CFG", "darknet"), ("a.prototxt.GZ", "caffe"), ("a.onnx", "onnx")])
def test_the_extension_decides_where_the_content_does_not(save, file, name):
    assert detect(save("# nothing but a comment\n", file)) == name


@pytest.mark.parametrize(
    ("content", "file", "message"),
    [
        (b"", "a.cfg", "is empty"),
        (" \r\n".encode("utf-16"), "a.cfg", "is empty"),
        (LFS_POINTER, "a.onnx", "git lfs pull"),
        ("\n\n<!DOCTYPE html>\n" + TEXTS["darknet"], "a.cfg", "saved web page"),
        ("<pre>" + TEXTS["caffe"], "a.prototxt", "saved web page"),
        ("404: Not Found", "a.cfg", "web server's error"),
        ("Entry not found", "a.onnx", "web server's error"),
        (r"{\rtf1 [net]", "a.cfg", "rich text"),
        ('{"layers": {}}', "config.json", "hf:FOLDER"),
        (pickle.dumps({}), "a.bin", "pickle, which netfit never loads.*package.module:factory"),
        (pickle.dumps({}, protocol=0), "a.pkl", "pickle, which netfit never loads"),
        (zipped("a/data.pkl"), "a.pt", "PyTorch checkpoint"),
        (zipped("a/data/0", "a/data.pkl"), "scripted.pt", "PyTorch checkpoint"),
        (zipped("a.cfg"), "a.zip", "is an archive"),
        (gzip.compress(tarfile.TarInfo("a.cfg").tobuf() + TEXTS["darknet"].encode()), "a.tgz", "is an archive"),
        (b'\x10\0\0\0\0\0\0\0{"a":', "a.safetensors", "safetensors weights"),
        (b"\x89HDF\r\n", "a.h5", "convert it to ONNX"),
        (DARKNET_WEIGHTS, "Net.v2.WEIGHTS.gz", r"without their network.*such as Net\.v2\.cfg"),
        (DARKNET_WEIGHTS, "yolov4.conv.137", r"without their network; pass the network's \.cfg file"),
        (CAFFEMODEL, "a.caffemodel", r"such as a\.prototxt"),
        (CAFFEMODEL, "a.bin", r"the network's \.prototxt file"),
        ("classes = 2\ntrain = train.txt\n", "obj.data", r"pass the \.cfg"),
        ("class Net:\n    input_dim: int\n    net: Module\n", "net.py", "-- python FILE.*FILE:factory"),
        ("person\nbicycle\n", "coco.names", "is not a model"),
        ("layer" + " " * 65_000 + "input_shape", "backtracking", "is not a model"),
        (gzip.compress(b"#\n" * limits.TEXT_BYTES, 1), "bomb", "past the limit"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named(save, content, file, message):
    with pytest.raises(FileError, match=message):
        detect(save(content, file))


def test_a_path_that_is_no_file(save):
    folder = save(TEXTS["darknet"], "yolov4.cfg").parent
    for path, message in [
        (folder, "is a folder"),
        (folder / "yolo4.cfg", r"Did you mean yolov4\.cfg"),
        (folder / "yolov4.cfg" / "inside", "no such file"),
        (folder / "zero\0byte", "no such file"),
    ]:
        with pytest.raises(FileError, match=message):
            detect(path)


@pytest.mark.skipif(os.name != "posix", reason="needs links and pipes")
def test_a_broken_link_and_a_pipe_are_refused(tmp_path):
    (tmp_path / "link.cfg").symlink_to("gone.cfg")
    with pytest.raises(FileError, match=r"link to gone\.cfg, which does not exist"):
        detect(tmp_path / "link.cfg")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileError, match="not a regular file"):
        detect(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "git lfs pull"),
        (b"\n<html><body>Virus scan warning", "web page"),
        (gzip.compress(DARKNET_WEIGHTS), "gunzip"),
        (zipped("a/data.pkl"), "PyTorch checkpoint"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_weights_file_is_named_and_real_ones_pass(save, content, message):
    refuse_wrong_weights(save(DARKNET_WEIGHTS))
    refuse_wrong_weights(save(CAFFEMODEL))
    with pytest.raises(FileError, match=message):
        refuse_wrong_weights(save(content))


@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\x08", b"#"]), st.binary(max_size=80))
def test_any_bytes_give_a_format_or_a_refusal(save, opening, rest):
    with contextlib.suppress(FileError):
        assert detect(save(opening + rest)) in {*TEXTS, "cntk", "onnx"}
