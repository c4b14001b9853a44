"""The fields that Caffe knows, and the check that gives each parsed value its type.

Names and types follow src/caffe/proto/caffe.proto of BVLC/caffe at 9b89154. Caffe refuses any other field
(util/io.cpp ReadProtoFromTextFile); here the fields of the forks in `forks/` are read, and any other is a warning.
"""

from __future__ import annotations

import codecs
import difflib
import functools
import re
from typing import Any, NamedTuple

from netfit import limits
from netfit.errors import suggestion
from netfit.formats.caffe.fork_fields import FORK_LAYER_BLOCKS, FORK_MESSAGES
from netfit.formats.caffe.prototxt import STRING, Document, Field, Message

OTHER_DATA_BLOCK = "block of unknown name"
"""The field under which a layer keeps the batch_size of a block that is otherwise unknown."""

_ENGINE = "DEFAULT|CAFFE|CUDNN engine"
_FILLERS = "Filler weight_filler bias_filler"
_OLD_TRANSFORM = "float scale; text source mean_file; uint batch_size crop_size; bool mirror"

# Each entry is "type name name; type name". A * marks a repeated type, a + a fork's field whose meaning is known.
_LAYER_BLOCKS = {
    "accuracy_param": "uint top_k; int axis ignore_label",
    "argmax_param": "bool out_max_val; uint top_k; int axis",
    "batch_norm_param": "bool use_global_stats; float moving_average_fraction eps",
    "bias_param": "int axis num_axes; Filler filler",
    "clip_param": "float min max",
    "concat_param": "int axis; uint concat_dim",
    "contrastive_loss_param": "float margin; bool legacy_version",
    "convolution_param": "uint num_output group pad_h pad_w kernel_h kernel_w stride_h stride_w +hole; int axis;"
    f"uint* pad kernel_size stride dilation; bool bias_term force_nd_im2col; {_FILLERS}; {_ENGINE}",
    "crop_param": "int axis; uint* offset",
    "data_param": f"{_OLD_TRANSFORM}; uint rand_skip prefetch; LEVELDB|LMDB backend; bool force_encoded_color",
    "dropout_param": "float dropout_ratio; bool +sample_weights_test",
    "dummy_data_param": "Filler* data_filler; Shape* shape; uint* num channels height width",
    "eltwise_param": "PROD|SUM|MAX operation; float* coeff; bool stable_prod_grad",
    "elu_param": "float alpha",
    "embed_param": f"uint num_output input_dim; bool bias_term; {_FILLERS}",
    "exp_param": "float base scale shift",
    "flatten_param": "int axis end_axis",
    "hdf5_data_param": "text source; uint batch_size; bool shuffle",
    "hdf5_output_param": "text file_name",
    "hinge_loss_param": "|L1|L2 norm",
    "image_data_param": f"{_OLD_TRANSFORM}; uint rand_skip new_height new_width; bool shuffle is_color;"
    "text root_folder; int ignore_label; NONE|IMAGE|PIXEL label_type",
    "infogain_loss_param": "text source; int axis",
    "inner_product_param": f"uint num_output; bool bias_term transpose; int axis; {_FILLERS}",
    "input_param": "Shape* shape",
    "log_param": "float base scale shift",
    "loss_param": "int ignore_label; FULL|VALID|BATCH_SIZE|NONE normalization; bool normalize +weight_by_label_freqs;"
    "float* +class_weighting",
    "lrn_param": f"uint local_size; float alpha beta k; ACROSS_CHANNELS|WITHIN_CHANNEL norm_region; {_ENGINE}",
    "memory_data_param": "uint batch_size channels height width",
    "mvn_param": "bool normalize_variance across_channels; float eps",
    "parameter_param": "Shape shape",
    "pooling_param": "MAX|AVE|STOCHASTIC pool; uint pad pad_h pad_w kernel_size kernel_h kernel_w stride stride_h "
    f"stride_w; bool global_pooling +ceil_mode; CEIL|FLOOR round_mode; {_ENGINE}",
    "power_param": "float power scale shift",
    "prelu_param": "Filler filler; bool channel_shared",
    "python_param": "text module layer param_str; bool share_in_parallel",
    "recurrent_param": f"uint num_output; bool debug_info expose_hidden; {_FILLERS}",
    "reduction_param": "|SUM|ASUM|SUMSQ|MEAN operation; int axis; float coeff",
    "relu_param": f"float negative_slope; {_ENGINE}",
    "reshape_param": "Shape shape; int axis num_axes",
    "scale_param": "int axis num_axes; bool bias_term; Filler filler bias_filler",
    "sigmoid_param": _ENGINE,
    "slice_param": "int axis; uint* slice_point; uint slice_dim",
    "softmax_param": f"int axis; {_ENGINE}",
    "spp_param": f"uint pyramid_height; MAX|AVE|STOCHASTIC pool; {_ENGINE}",
    "swish_param": "float beta",
    "tanh_param": _ENGINE,
    "threshold_param": "float threshold",
    "tile_param": "int axis tiles",
    "transform_param": "float scale; float* mean_value; uint crop_size; text mean_file;"
    "bool mirror force_color force_gray; uint +crop_h +crop_w +crop_height +crop_width; float* scale_factors;"
    "Resize resize_param; Opaque noise_param distort_param expand_param emit_constraint",
    "window_data_param": f"{_OLD_TRANSFORM}; float fg_threshold bg_threshold fg_fraction; uint context_pad;"
    "text crop_mode root_folder; bool cache_images",
} | FORK_LAYER_BLOCKS
_ANY_LAYER = "text name; text* bottom top; float* loss_weight; Rule* include exclude; Opaque* blobs;" + ";".join(
    f"{name} {name}" for name in _LAYER_BLOCKS
)
_MESSAGES = {
    **_LAYER_BLOCKS,
    **FORK_MESSAGES,
    "Batched": "uint batch_size",
    "Shape": "int* dim",
    "Filler": "text type; float value min max mean std; int sparse; FAN_IN|FAN_OUT|AVERAGE variance_norm",
    "State": "TRAIN|TEST phase; int level; text* stage",
    "Rule": "TRAIN|TEST phase; int min_level max_level; text* stage not_stage",
    "Param": "text name; STRICT|PERMISSIVE share_mode; float lr_mult decay_mult",
    "Layer": f"{_ANY_LAYER}; text type; TRAIN|TEST phase; Param* param; bool* propagate_down;"
    "float* +blobs_lr +weight_decay",
    "OldLayer": f"{_ANY_LAYER}; word type; text* param; STRICT|PERMISSIVE* blob_share_mode;"
    "float* blobs_lr weight_decay; Opaque layer",
    "Net": "text name; text* input; Shape* input_shape; int* input_dim; bool force_backward debug_info; State state;"
    "Layer* layer; OldLayer* layers",
    "Solver": "text net train_net lr_policy regularization_type snapshot_prefix type; text* test_net weights;"
    "Net net_param train_net_param; Net* test_net_param; State train_state; State* test_state;"
    "int* test_iter stepvalue; int test_interval display average_loss iter_size snapshot device_id;"
    "word max_iter stepsize random_seed; text eval_type ap_version; bool show_per_class_result; int* plateau_winsize;"
    "bool test_compute_loss test_initialization snapshot_diff debug_info snapshot_after_train layer_wise_reduce;"
    "float base_lr gamma power momentum weight_decay clip_gradients delta momentum2 rms_decay;"
    "HDF5|BINARYPROTO snapshot_format; CPU|GPU solver_mode; SGD|NESTEROV|ADAGRAD|RMSPROP|ADADELTA|ADAM solver_type",
}

_INTEGER = re.compile(r"-?(?:0[xX](?P<hex>[0-9a-fA-F]{1,16})|0(?P<octal>[0-7]{1,22})|(?P<plain>0|[1-9][0-9]{0,19}))")
_FLOAT = re.compile(r"[-+]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[-+]?[0-9]++)?f?|inf|infinity|nan)", re.I)
_ESCAPE = re.compile(rb"\\(?:[0-3][0-7]{2}|x[0-9a-fA-F]{2}|[abfnrtv\\'\"])")
_SWITCHES = {"true": True, "True": True, "t": True, "1": True, "false": False, "False": False, "f": False, "0": False}
_MOST_TYPO_CHECKS = 10


class _Type(NamedTuple):
    name: str
    repeated: bool
    fork: bool


@functools.cache
def fields_of(kind: str) -> dict[str, _Type]:
    groups = (group.split() for group in _MESSAGES[kind].split(";"))
    return {
        name.lstrip("+"): _Type(first.rstrip("*"), first.endswith("*"), name.startswith("+"))
        for first, *names in groups
        for name in names
    }


def check(message: Message, kind: str) -> None:
    """Give every value under `message` its type, in place, and set aside the fields that are not known."""
    known, document = fields_of(kind), message.document
    given, message.fields = message.fields, {}
    unknown_fields = []
    for written, values in given.items():
        if not values:
            continue
        name = written.lower()
        if name not in known:
            _note_unknown(document, written, values[0], kind)
            unknown_fields.append(written)
            _keep_batch_size(message, values[0])
            continue
        if name != written:
            document.warn(values[0].start, f"{written} is read as {name}, but Caffe would refuse the capitals")
        if known[name].fork:
            document.warn(values[0].start, f"{name} is followed here, but stock Caffe would refuse it in this place")
        for value in values:
            _convert(document, name, value, known[name].name)
            if isinstance(value.value, Message):
                unknown_fields += value.value.unknown_fields
        merged = sorted(message.fields[name] + values, key=lambda each: each.start) if name in message else values
        message.fields[name] = merged
        if len(merged) > 1 and not known[name].repeated:
            _check_repeat(document, name, merged)
    message.unknown_fields = tuple(unknown_fields)


def _keep_batch_size(layer: Message, unknown: Field) -> None:
    block = unknown.value
    if isinstance(block, Message) and "batch_size" in block:
        block.fields = {"batch_size": block.fields["batch_size"]}
        check(block, "Batched")
        layer.fields[OTHER_DATA_BLOCK] = [unknown]


def _note_unknown(document: Document, name: str, value: Field, kind: str) -> None:
    known = fields_of(kind)
    of_a_fork = name.endswith("_param") or kind in FORK_LAYER_BLOCKS or kind in FORK_MESSAGES
    if len(document.warnings) < _MOST_TYPO_CHECKS and not of_a_fork:
        warning = _unknown_warning(name)
        if warning not in document.warnings and difflib.get_close_matches(name[:100], known, n=1, cutoff=0.88):
            raise document.error(value.start, f"{name} is not a field that Caffe knows. {suggestion(name, known)}")
    document.warn(value.start, _unknown_warning(name))


def _unknown_warning(name: str) -> str:
    return f"{name:.60} is not a field of stock Caffe, which would refuse the file; it is ignored here"


def _check_repeat(document: Document, name: str, values: list[Field]) -> None:
    for other in values[1:]:
        if other.value != values[0].value:
            first = document.line(values[0].start)
            raise document.error(other.start, f"{name} was already given on line {first}; keep one of the two")
    document.warn(values[1].start, f"{name} is given twice, which Caffe would refuse")


def _convert(document: Document, name: str, field: Field, kind: str) -> None:
    is_block = kind in _MESSAGES or kind == "Opaque"
    if is_block != isinstance(field.value, Message):
        form = f"a block: {name} {{ ... }}" if is_block else f"a value: {name}: ..."
        raise document.error(field.start, f"{name} must be {form}")
    if kind in _MESSAGES:
        check(field.value, kind)
    elif not is_block:
        try:
            field.value, surprise = _scalar(field.value, kind)
        except ValueError as error:
            raise document.error(field.start, f"{name}: {field.value:.40} {error}") from None
        if surprise:
            document.warn(field.start, f"{name} {surprise}")


def _scalar(text: str, kind: str) -> tuple[Any, str]:
    """The value, and a warning if Caffe would not read it as it looks."""
    quoted = text[0] in "\"'"
    word = _unquote(text) if quoted else text
    if kind == "text":
        return word, "" if quoted else "has no quotes, which Caffe would refuse"
    value: Any
    if kind == "word":
        value, surprise = word, ""
    elif kind in ("int", "uint"):
        value, surprise = _integer(word, -limits.DIMENSION if kind == "int" else 0)
    elif kind == "float":
        if not _FLOAT.fullmatch(word):
            raise ValueError("is not a number")
        value, surprise = float(word if word.lower().endswith("inf") else word.rstrip("fF")), ""
    else:
        value, surprise = _named(word, _SWITCHES if kind == "bool" else _choices(kind))
    return value, "has quotes, which Caffe would refuse" if quoted else surprise


def _integer(word: str, least: int) -> tuple[Any, str]:
    found = _INTEGER.fullmatch(word)
    if not found:
        if whole := re.fullmatch(r"\+?(-?[1-9][0-9]{0,9}|0)(\.0*)?", word):
            return _integer(whole[1], least)[0], "must be written as a plain whole number for Caffe"
        raise ValueError("is not a whole number within the limit")
    value = int(word, 16 if found["hex"] else 8 if found["octal"] else 10)
    if not least <= value <= limits.DIMENSION:
        raise ValueError(f"must be between {least} and the limit of {limits.DIMENSION}")
    return value, f"has a leading zero, so Caffe reads {word} as octal: {value}" if found["octal"] else ""


@functools.cache
def _choices(kind: str) -> dict[str, Any]:
    """An enumeration's values by name and by number."""
    words = [(number, word) for number, word in enumerate(kind.split("|")) if word]
    return {word: word for _, word in words} | {str(number): word for number, word in words}


def _named(word: str, choices: dict[str, Any]) -> tuple[Any, str]:
    if word in choices:
        return choices[word], ""
    for spelling in (word.upper(), word.lower()):
        if spelling in choices:
            return choices[spelling], f"is read as {spelling}, but Caffe would refuse it as {word}"
    raise ValueError(f"is not allowed. {suggestion(word, filter(str.isidentifier, choices))}")


def _unquote(text: str) -> str:
    content = "".join(part[1:-1] for part in re.findall(STRING, text)).encode("utf-8", "surrogateescape")
    raw = _ESCAPE.sub(lambda found: codecs.decode(found[0], "unicode_escape").encode("latin-1"), content)
    return raw.decode("utf-8", "backslashreplace")
