"""From the file's dictionary to a flat network (CNTKv2LibraryDll/CompositeFunction.cpp, Deserialize)."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from netfit import limits
from netfit.errors import FileError
from netfit.formats.cntk.components import components
from netfit.formats.cntk.dictionary import Array, Axis
from netfit.formats.cntk.network import (
    CONSTANT,
    DELAYS,
    INPUT,
    OPS,
    PARAMETER,
    SECOND_OUTPUT,
    BlockFunction,
    Dynamic,
    Network,
    Node,
    Tensor,
)

T = TypeVar("T")
Record = Mapping[str, Any]

_LEAVES = {0: INPUT, 2: PARAMETER, 3: CONSTANT}
_ELEMENT_SIZES = {2: 8, 4: 2, 5: 1, 6: 2}
_OUTPUT = "_Output_"
_MAP = "block_function_composite_arguments_map"


def flatten(content: Record, source: str) -> Network:
    if content.get("type") != "CompositeFunction":
        raise FileError(
            source, "is a CNTK dictionary without a network; for a trainer's .ckp file, pass the model saved beside it"
        )
    return _Graph(content, source).network()


class _Graph:
    """Values are known by uid: a variable's own, or FUNCTION_Output_N."""

    def __init__(self, content: Record, source: str) -> None:
        self._source = source
        self._root = self._field(content, "root", str)
        self._variables = self._records(content, "inputs")
        self._functions = self._records(content, "primitive_functions")
        self._aliases: dict[str, str] = {}
        self._results: dict[str, list[str]] = {}
        self._blocks = [uid for uid, function in self._functions.items() if _op(function) == "Block"]
        for uid in self._blocks:
            keys, values = (self._uids(self._functions[uid], f"{_MAP}_{part}") for part in ("keys", "values"))
            self._aliases.update(zip(keys, values, strict=False))
            self._aliases.update((f"{uid}{_OUTPUT}{i}", result) for i, result in enumerate(self._outputs(uid)))

    def network(self) -> Network:
        named = [(self._name(uid), self._resolve(uid)) for uid in self._visible_outputs()]
        reads = functools.cache(self._reads)
        order: list[str] = []
        loops = []
        for component in components([uid for _, uid in named], reads):
            if len(component) > 1 or component[0] in reads(component[0]):
                loops.append(range(len(order), len(order) + len(component)))
                order += self._loop_order(component, reads)
            else:
                order += component
        index = {uid: position for position, uid in enumerate(order)}
        names, blocks, saved = *self._block_labels(index), self._saved_tensors()
        nodes = tuple(
            self._node(uid, tuple(index[read] for read in reads(uid)), names.get(uid), saved.get(uid), blocks.get(uid))
            for uid in order
        )
        return Network(self._source, nodes, tuple((name, index[uid]) for name, uid in named), tuple(loops))

    def _node(
        self, uid: str, inputs: tuple[int, ...], name: str | None, saved: Tensor | None, block: BlockFunction | None
    ) -> Node:
        name = name or self._name(uid)
        if function := self._function_of(uid):
            op = _op(function) if uid.endswith(f"{_OUTPUT}0") else SECOND_OUTPUT
            return Node(name, op, inputs, _attributes(function), saved, block=block)
        variable = self._variables[uid]
        op, tensor = _LEAVES[variable["kind"]], self._tensor(variable)
        if op == INPUT:
            return Node(name, op, saved=tensor)
        values = self._field(variable, "value", Array)
        if min(tensor.shape, default=1) < 1 or Tensor(values.shape).elements != tensor.elements:
            raise self._broken(f"the values of {uid} do not match its shape")
        return Node(name, op, saved=tensor._replace(dynamic=Dynamic.NONE), values=values)

    def _function_of(self, uid: str) -> Record | None:
        return self._functions.get(uid.rpartition(_OUTPUT)[0]) if _OUTPUT in uid else None

    def _name(self, uid: str) -> str:
        record = self._function_of(uid) or self._variables.get(uid, {})
        name = record.get("name")
        first = uid.removesuffix(f"{_OUTPUT}0")
        return name if name and isinstance(name, str) and _OUTPUT not in first else first

    def _outputs(self, uid: str, depth: int = 0) -> list[str]:
        """What a function gives. A Combine passes its inputs on, and a block the outputs of its inner root."""
        if uid not in self._functions:
            raise self._broken(f"the function {uid} is missing")
        if depth > limits.NESTING:
            raise self._broken(f"its blocks nest past the limit of {limits.NESTING}")
        if uid not in self._results:
            function = self._functions[uid]
            if _op(function) == "Combine":
                self._results[uid] = self._uids(function, "inputs")
            elif _op(function) == "Block":
                inner = self._field(self._field(function, "block_function_composite", dict), "root", str)
                self._results[uid] = self._outputs(inner, depth + 1)
            else:
                masked = _op(function) == "UnpackSequence" and not _attributes(function).get(
                    "sequenceUnpackSuppressMaskOutput"
                )
                self._results[uid] = [f"{uid}{_OUTPUT}{i}" for i in range(1 + (masked or _op(function) == "TopK"))]
        return self._results[uid]

    def _visible_outputs(self) -> list[str]:
        outputs = self._outputs(self._root)
        if not outputs:
            raise self._broken("it has no output")
        is_block = _op(self._functions[self._root]) == "Block"
        return [f"{self._root}{_OUTPUT}{i}" for i in range(len(outputs))] if is_block else outputs

    def _resolve(self, uid: str) -> str:
        """Follow placeholders and blocks' outputs to the primitive or the leaf behind them."""
        chain: dict[str, None] = {}
        while uid in self._aliases:
            if uid in chain:
                raise self._broken(f"{uid} stands for itself")
            chain[uid] = None
            uid = self._aliases[uid]
        self._aliases.update(dict.fromkeys(chain, uid))
        return uid

    def _reads(self, uid: str) -> list[str]:
        if function := self._function_of(uid):
            first = f"{function['uid']}{_OUTPUT}0"
            return [self._resolve(read) for read in self._uids(function, "inputs")] if uid == first else [first]
        if uid not in self._variables:
            raise self._broken(f"{uid} is read and never defined")
        if self._field(self._variables[uid], "kind", int) not in _LEAVES:
            raise FileError(
                self._source, f"{uid} is a placeholder with no input; apply the model to an input and save it again"
            )
        return []

    def _loop_order(self, members: Sequence[str], reads: Callable[[str], list[str]]) -> list[str]:
        """One step of a loop, which starts at its delays."""
        inside = set(members)
        edges = {
            uid: [read for read in reads(uid)[_op(self._function_of(uid) or {}) in DELAYS :] if read in inside]
            for uid in members
        }
        try:
            return list(graphlib.TopologicalSorter(edges).static_order())
        except graphlib.CycleError as error:
            raise self._broken(f"{error.args[1][0]} depends on itself without a delay") from None

    def _block_labels(self, index: Mapping[str, int]) -> tuple[dict[str, str], dict[str, BlockFunction]]:
        """The node that gives a block's result takes the block's name."""
        names: dict[str, str] = {}
        blocks: dict[str, BlockFunction] = {}
        for uid in self._blocks:
            function, result = self._functions[uid], self._resolve(f"{uid}{_OUTPUT}0")
            arguments = [self._resolve(argument) for argument in self._uids(function, f"{_MAP}_values")]
            if result in arguments or not all(argument in index for argument in arguments):
                continue
            if (name := self._name(f"{uid}{_OUTPUT}0")) != uid:
                names[result] = name
            op = str(function.get("block_function_op_name"))
            blocks.setdefault(
                result, BlockFunction(op, tuple(index[argument] for argument in arguments), _attributes(function))
            )
        return names, blocks

    def _saved_tensors(self) -> dict[str, Tensor]:
        """Outputs' shapes are not stored, but the placeholders that stand for them have theirs."""
        tensors = ((uid, self._tensor(variable)) for uid, variable in self._variables.items())
        return {self._resolve(uid): tensor for uid, tensor in tensors if min(tensor.shape, default=1) > 0}

    def _tensor(self, variable: Record) -> Tensor:
        shape = self._field(variable, "shape", tuple)
        if isinstance(shape, Axis):
            raise self._broken(f"{variable['uid']} has no shape")
        dynamic = Dynamic(min(len(self._field(variable, "dynamic_axis", list)), Dynamic.SEQUENCE))
        element_size = _ELEMENT_SIZES.get(self._field(variable, "data_type", int), 4)
        return Tensor(shape, dynamic, element_size, bool(variable.get("is_sparse")))

    def _records(self, content: Record, key: str) -> dict[str, Record]:
        records = self._field(content, key, list)
        if not all(isinstance(record, dict) for record in records):
            raise self._broken(f"its list of {key} holds something else")
        return {self._field(record, "uid", str): record for record in records}

    def _uids(self, function: Record, key: str) -> list[str]:
        uids = self._field(function, key, list)
        if not all(isinstance(uid, str) for uid in uids):
            raise self._broken(f"the {key} of {function['uid']} are not names")
        return uids

    def _field(self, record: Record, key: str, kind: type[T]) -> T:
        value = record.get(key)
        if not isinstance(value, kind):
            raise self._broken(f"{record.get('uid', 'a record')!s:.80} has no {key}")
        return value

    def _broken(self, problem: str) -> FileError:
        return FileError(self._source, f"is not a whole CNTK model: {problem}; download or save it again")


def _op(function: Record) -> str:
    code = function.get("op")
    if not isinstance(code, int):
        return "UserFunction"
    return OPS[code] if 0 <= code < len(OPS) else f"op {code}"


def _attributes(function: Record) -> Record:
    attributes = function.get("attributes")
    return attributes if isinstance(attributes, dict) else {}
