"""Text as people save it reads like clean text, and an edit is saved the same way."""

import codecs
import gzip
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import netfit
from netfit.errors import FileError
from netfit.text import TextFile, read_text, with_lf

TEXT = "# caf\xe9\n[net]\nwidth=32\n"
SAVED = {
    "plain": (TEXT.encode(), []),
    "latin-1": (TEXT.encode("latin-1"), []),
    "mark": (TEXT.encode("utf-8-sig"), ["a byte-order mark"]),
    "mark, then latin-1": (codecs.BOM_UTF8 + TEXT.encode("latin-1"), ["a byte-order mark"]),
    "utf-16": (TEXT.encode("utf-16"), ["UTF-16 encoding"]),
    "utf-16-be": (codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), ["UTF-16 encoding"]),
    "utf-16-le, no mark": (TEXT.encode("utf-16-le"), ["UTF-16 encoding"]),
    "utf-16-be, no mark": (TEXT.encode("utf-16-be"), ["UTF-16 encoding"]),
    "utf-32": (TEXT.encode("utf-32"), ["UTF-32 encoding"]),
}


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, **keywords):
        (tmp_path / "net.cfg").write_bytes(content)
        return read_text(tmp_path / "net.cfg", **keywords)

    return save_and_read


@pytest.mark.parametrize("way", SAVED)
def test_each_encoding_gives_the_same_text_and_is_written_back_as_it_was(read, way):
    content, oddities = SAVED[way]
    file = read(content)
    assert (file.text.replace("\udce9", "\xe9"), file.oddities()) == (TEXT, oddities)
    assert file.encode(file.text, Path("out.cfg")) == content


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_may_open_with_another_script(read, encoding):
    text = "# \u4e00\u3064\u306e\u8a2d\u5b9a\n" + TEXT
    assert read(text.encode(encoding)).text == text


@pytest.mark.parametrize(
    ("comment", "encoding"),
    [
        ("\u8bad\u7ec3\u7684\u6279\u91cf\u5927\u5c0f", "gbk"),
        ("\u0440\u0430\u0437\u043c\u0435\u0440", "cp1251"),
        ("\u201cx\u201d", "cp1252"),
    ],
)
@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_comment_in_a_legacy_encoding_is_kept_byte_for_byte(read, comment, encoding, ending):
    content = (f"# {comment}\n" * 5 + "[net]\nwidth=32" + ending).encode(encoding)
    file = read(content)
    assert file.text.endswith("\n[net]\nwidth=32" + ending)
    assert file.encode(file.text, Path("out.cfg")) == content


@given(st.text(st.characters(codec="utf-8")), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]))
def test_any_unicode_comment_is_read_as_written(tmp_path_factory, comment, encoding):
    path, text = tmp_path_factory.getbasetemp() / "any.cfg", f"[net]\nwidth=32\n# {comment}\n"
    path.write_bytes(text.encode(encoding))
    assert read_text(path).text == text


def test_an_edit_of_a_gzipped_file_is_packed_only_if_its_name_says_so(read):
    file = read(gzip.compress(TEXT.encode()))
    assert (file.text, file.oddities()) == (TEXT, ["gzip compression"])
    assert gzip.decompress(file.encode("new", Path("out.cfg.GZ"))) == b"new"
    assert file.encode("new", Path("out.cfg")) == b"new"


@pytest.mark.parametrize(
    ("text", "newline", "chokes"),
    [
        ("a", "\n", False),
        ("a\nb\r", "\n", False),
        ("a\r\nb\r\n", "\r\n", False),
        ("a\r\r\nb\r\r\n", "\r\r\n", False),
        ("a\rb\r", "\r", True),
        ("a\nb\r  c\n", "\n", True),
    ],
)
def test_only_a_lone_cr_between_lines_is_an_oddity(text, newline, chokes):
    file = TextFile("net.cfg", text)
    assert (file.newline, file.oddities()) == (newline, ["CR line ends"] * chokes)


@given(st.text("a \r\n\f\x85\u2028"))
def test_lines_end_at_lf_and_cr_alone_and_lose_nothing(text):
    lines = TextFile("net.cfg", text).lines()
    assert "".join(lines) == text
    assert [line.rstrip("\r\n") for line in lines] == with_lf(text).removesuffix("\n").split("\n")[: len(text)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_limit_is_on_the_unpacked_size(read, pack):
    assert len(read(pack(b"#" * 1024), limit=1024).text) == 1024
    with pytest.raises(FileError, match=r"over 1\.00 KiB of text"):
        read(pack(b"#" * 1025), limit=1024)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(TEXT.encode())[:-9], "gzip data is cut short or damaged"),
        (gzip.compress(TEXT.encode())[:-8] + bytes(8), "gzip data is cut short or damaged"),
        (TEXT.encode("utf-16")[:-1], "is not valid UTF-16"),
    ],
    ids=["short", "checksum", "half a character"],
)
def test_damage_is_named(read, content, message):
    with pytest.raises(FileError, match=message):
        read(content)


def test_a_file_that_cannot_be_opened_is_refused(tmp_path):
    with pytest.raises(FileError, match="cannot be read"):
        read_text(tmp_path / "absent.cfg")


LEGACY = {
    "net.cfg": "[net]\nwidth=8\nheight=8\nchannels=3\ncaf\xe9=1\n[convolutional]\nfilters=2\nactivation=r\xe9lu\n",
    "net.prototxt": 'input: "\xe9" input_shape { dim: 1 dim: 4 }\n'
    'layer { name: "\xe8" type: "ReLU" bottom: "\xe9" top: "\xe8" }\n',
}


@pytest.mark.parametrize("name", LEGACY)
def test_names_in_a_legacy_encoding_can_be_reported(tmp_path, name):
    (tmp_path / name).write_bytes(LEGACY[name].encode("latin-1"))
    estimate = netfit.estimate(tmp_path / name)
    assert all(report.encode() for report in (str(estimate), estimate.to_html()))
    assert estimate.peak_bytes == netfit.estimate(_saved_as_utf8(tmp_path / name)).peak_bytes


def _saved_as_utf8(path):
    path.write_text(LEGACY[path.name], "utf-8")
    return path
