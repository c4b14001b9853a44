"""Telling a file's format by its content, and naming the wrong files that people pass."""

from __future__ import annotations

import gzip
import os
import re
import stat
from pathlib import Path

from netfit.errors import FileError, suggestion
from netfit.text import find_encoding, open_bytes, read_text, unreadable, with_lf

_HEAD_BYTES = 1 << 16
_KNOWN = "a Darknet .cfg, a Caffe .prototxt, Leela Zero weights, a CNTK .model or an .onnx file"
_PYTORCH = "pass package.module:factory, torchvision:NAME, timm:NAME or hf:REPO, or export the model to ONNX"
_PICKLE = f"a pickle, which netfit never loads because it can run code; {_PYTORCH}"

_BY_SUFFIX = {".cfg": "darknet", ".prototxt": "caffe", ".pbtxt": "caffe", ".onnx": "onnx"}
_WEIGHTS_ALONE = {".weights": ".cfg", ".caffemodel": ".prototxt", ".solverstate": ".prototxt"}
_WRONG_SUFFIXES = {
    ".data": "is not a network; pass the .cfg or the .onnx file that it goes with",
    ".py": "is Python source; run it as a script with `-- python FILE`, or name a model in it as FILE:factory",
    **dict.fromkeys((".pt", ".pth", ".pkl"), f"is named like {_PICKLE}"),
}

_LEADING_COMMENTS = re.compile(r"(?:\s*+[#;][^\r\n]*+)*+\s*+")
_TEXT_FORMATS = (
    ("darknet", re.compile(r"^[ \t]*+\[[ \t]*+(net|network|convolutional|conv)[ \t]*+\]", re.I | re.M)),
    ("caffe", re.compile(r"\b(layers?|input_shape|net_param)\s*+:?\s*+[{<]", re.I)),
    ("caffe", re.compile(r"(\Aname|\b(input|net|train_net))\s*+:\s*+[\"']|\b(input_dim|base_lr)\s*+:\s*+[.\d]")),
    ("leela-zero", re.compile(r"\A\d{1,3}[ \t]*+\n\s*+[-+.\d][-+.,\deE]*+[ \t]++[-+.\d]")),
)
_FAILED_DOWNLOADS = (
    (re.compile(r"\s*+\Z"), "is empty; download or save it again"),
    (re.compile(r"version https://git-lfs"), "is a Git LFS pointer, not the file itself; run `git lfs pull`"),
    (
        re.compile(r"\s*+<(!doctype|!--|\?xml|(html|head|body|meta|div|pre)[\s>])", re.I),
        "is a saved web page; download the raw file instead",
    ),
    (
        re.compile(r"([45]\d\d: [\w ]{1,40}|(Entry )?Not Found)\s*+\Z", re.I),
        "holds only a web server's error message; check the address, and download it again",
    ),
)
_WRONG_TEXT = (
    (re.compile(r"\{\\rtf"), "is rich text; save it as plain text"),
    (re.compile(r'\s*+\{\s*+"'), "is JSON, not a network; for a Hugging Face config pass hf:FOLDER"),
)
_ARCHIVE = re.compile(rb"PK\x03\x04|\xfd7zXZ|BZh[1-9]1AY|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar[ \x00]", re.S)
_WRONG_BINARY = (
    (re.compile(rb"\x80[\x02-\x05]"), f"is {_PICKLE}"),
    (re.compile(rb"PK\x03\x04.{26,400}?(\.pkl|/data/0)", re.S), f"is a PyTorch checkpoint, {_PICKLE}"),
    (_ARCHIVE, f"is an archive; unpack it and pass {_KNOWN}"),
    (re.compile(rb'.{5}\x00{3}\{\s*"', re.S), f"holds safetensors weights without their network; {_PYTORCH}"),
    (re.compile(rb"\x89HDF|GGUF|.{4}TFL3", re.S), "is in a format that netfit does not read; convert it to ONNX"),
)
# A CNTK Dictionary opens with its version and a keyed entry; the others are the over-2-GB and legacy layouts.
_CNTK = re.compile(rb"(\x08.)?\x12[\x80-\xff]{0,9}[\x00-\x7f]\x0a[\x01-\x40][a-z_]{3}|ktnc|B\x00C\x00N\x00", re.S)
# A ModelProto opens with ir_version, then the tag of another of its fields.
_ONNX = re.compile(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42\x72]")
# Darknet's weights open with three version numbers, and Caffe's with the net's name and the tag of `layer`.
_WEIGHTS = (
    (re.compile(rb"\x00{4}[\x01\x02]\x00{3}.\x00{3}", re.S), ".cfg"),
    (re.compile(rb"\x0a[\x00-\x7f][ -~]*+\xa2\x06"), ".prototxt"),
)


def detect(path: Path) -> str:
    """The name of the file's format. The extension decides only where the content does not."""
    head = _read_head(path)
    if _CNTK.match(head):
        return "cntk"
    if _ONNX.match(head):
        return "onnx"
    for signature, problem in _WRONG_BINARY:
        if signature.match(head):
            raise FileError(path, problem)
    text = _decoded(head)
    if len(head) == _HEAD_BYTES and len(_after_comments(text)) < len(text) // 2:
        text = read_text(path).text
    _refuse_by_opening(path, text, *_FAILED_DOWNLOADS, *_WRONG_TEXT)
    if "\0" not in text[:256]:
        body = with_lf(_after_comments(text)[:_HEAD_BYTES])
        for name, pattern in _TEXT_FORMATS:
            if pattern.search(body):
                return name
    return _by_name(path, head)


def refuse_wrong_weights(path: Path) -> None:
    """Name what a file given as weights really is, if its first bytes show a failed or still packed download."""
    with open_bytes(path) as file:
        head, gzipped = file.read(_HEAD_BYTES), isinstance(file, gzip.GzipFile)
    if gzipped:
        raise FileError(path, "is compressed; unpack it with gunzip")
    if _ARCHIVE.match(head):
        raise FileError(path, "is an archive or a PyTorch checkpoint; pass the runtime's own weights file, unpacked")
    _refuse_by_opening(path, _decoded(head), *_FAILED_DOWNLOADS)


def _by_name(path: Path, head: bytes) -> str:
    plain = Path(re.sub(r"(?i)(?<=.)\.gz\Z", "", path.name))
    suffix = plain.suffix.lower()
    alone = "holds weights without their network; pass the network"
    if suffix in _WEIGHTS_ALONE:
        raise FileError(path, f"{alone} file, such as {plain.with_suffix(_WEIGHTS_ALONE[suffix])}")
    for signature, network in _WEIGHTS:
        if signature.match(head):
            raise FileError(path, f"{alone}'s {network} file")
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    raise FileError(path, _WRONG_SUFFIXES.get(suffix, f"is not a model that netfit can read; pass {_KNOWN}"))


def _refuse_by_opening(path: Path, text: str, *openings: tuple[re.Pattern[str], str]) -> None:
    for opening, problem in openings:
        if opening.match(text):
            raise FileError(path, problem)


def _decoded(head: bytes) -> str:
    encoding, mark = find_encoding(head)
    return head[len(mark) :].decode(encoding, "replace")


def _after_comments(text: str) -> str:
    return _LEADING_COMMENTS.sub("", text, count=1)


def _read_head(path: Path) -> bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise FileError(path, f"is a folder; pass {_KNOWN}, or hf:{path} for a Hugging Face model")
    except (FileNotFoundError, NotADirectoryError, ValueError):
        if os.path.islink(path):
            raise FileError(path, f"is a link to {path.readlink()}, which does not exist; get that file") from None
        raise FileError(path, f"no such file. {_nearest_file(path)}") from None
    except OSError as error:
        raise unreadable(path, error) from error
    if not stat.S_ISREG(mode):
        raise FileError(path, "is not a regular file; save the model to a file and pass that")
    with open_bytes(path) as file:
        return file.read(_HEAD_BYTES)


def _nearest_file(path: Path) -> str:
    try:
        offer = suggestion(path.name, (entry.name for entry in path.parent.iterdir()))
    except (OSError, ValueError):
        offer = ""
    return offer if offer.startswith("Did") else "Check the path; `netfit zoo` lists the built-in models."
