"""Compiles the user's files so that their loops can be cut short. Lines keep their numbers."""

from __future__ import annotations

import ast
import builtins
import copy
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from netfit.runtimes.pytorch.script.child.loops import Loops
from netfit.runtimes.pytorch.tracing.sites import Sites, is_users

_LOOPS = "__netfit_loops__"
_NOT_PLAIN = (ast.Call, ast.Mod, ast.Subscript, ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)


def instrument_users_modules(loops: Loops, sites: Sites) -> None:
    """For the rest of this process's life."""
    setattr(builtins, _LOOPS, loops)
    original = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str | None) -> CodeType | None:
        path = str(loader.path)
        return compiled(loader.get_data(path), path, sites) if _has_loops_to_cut(path) else original(loader, name)  # type: ignore[arg-type]

    SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]


def _has_loops_to_cut(path: str) -> bool:
    """The user's files, and the pipelines of diffusers, each of which has a denoising loop of its own."""
    return is_users(path) or ("/diffusers/pipelines/" in path and not path.endswith(("utils.py", "__init__.py")))


def compiled(source: bytes | str, file: str, sites: Sites) -> CodeType:
    tree = _Instrumenter(file, sites).visit(ast.parse(source, file))
    code: CodeType = compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)
    return code


def _call(owner: str, method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(owner, ast.Load()), method, ast.Load()), list(args), [])


def _is_remainder(node: ast.AST) -> bool:
    is_mod = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)
    return is_mod and not isinstance(getattr(node, "left", None), ast.Constant)


def _compares_a_remainder(node: ast.AST, kind: type[ast.cmpop]) -> bool:
    return isinstance(node, ast.Compare) and _is_remainder(node.left) and isinstance(node.ops[0], kind)


def _passes_on_its_first(call: ast.Call) -> bool:
    is_plain = call.args and not isinstance(call.args[0], ast.Starred) and all(k.arg == "start" for k in call.keywords)
    return bool(is_plain) and getattr(call.func, "id", "") in ("enumerate", "zip")


def _yields(loop: ast.AST) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(loop))


def _tests_of_the_item(loop: ast.For) -> Iterator[ast.expr]:
    """A lambda for each comparison of the loop's variable in an `if`, unless it has a remainder or an effect."""
    if not isinstance(loop.target, ast.Name):
        return
    tests = (each.test for each in ast.walk(loop) if isinstance(each, ast.If | ast.IfExp))
    for comparison in (each for test in tests for each in ast.walk(test) if isinstance(each, ast.Compare)):
        parts = list(ast.walk(comparison))
        is_plain = not any(isinstance(each, _NOT_PLAIN) for each in parts)
        if is_plain and any(getattr(each, "id", "") == loop.target.id for each in parts):
            item = ast.arguments([], [ast.arg(loop.target.id)], None, [], [], None, [])
            yield ast.copy_location(ast.Lambda(item, copy.deepcopy(comparison)), comparison)


class _Instrumenter(ast.NodeTransformer):
    def __init__(self, file: str, sites: Sites) -> None:
        self.file, self.sites = file, sites

    def visit_For(self, node: ast.For) -> Any:
        tests = list(_tests_of_the_item(node))
        self.generic_visit(node)
        node.iter = self._over(node.iter, node, _yields(node), *tests)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        self.generic_visit(node)
        if not self._watch_comprehension(node):
            return node
        return ast.copy_location(_call(_LOOPS, "filled_out", node, self._site(node)), node)

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if (
            getattr(node.func, "id", "") in ("sum", "min", "max")
            and node.args
            and isinstance(node.args[0], ast.GeneratorExp)
        ):
            self._watch_comprehension(node.args[0])
        return node

    def _watch_comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> bool:
        """Only one that makes a call for each item can run a model."""
        loop = node.generators[0]
        is_watched = not loop.is_async and any(isinstance(each, ast.Call) for each in ast.walk(node.elt))
        if is_watched:
            loop.iter = self._over(loop.iter, node, False)
        return is_watched

    def visit_While(self, node: ast.While) -> Any:
        self.generic_visit(node)
        name = f"__netfit_loop_{node.lineno}__"
        start = ast.Assign(
            [ast.Name(name, ast.Store())], _call(_LOOPS, "watch", self._site(node), ast.Constant(_yields(node)))
        )
        node.test = ast.copy_location(ast.BoolOp(ast.And(), [node.test, _call(name, "goes_on_or_says_so")]), node.test)
        return [ast.copy_location(start, node), node]

    def visit_Expr(self, node: ast.Expr) -> Any:
        self.generic_visit(node)
        method = node.value.func if isinstance(node.value, ast.Call) else None
        if isinstance(method, ast.Attribute) and method.attr in ("append", "extend"):
            method.value = ast.copy_location(_call(_LOOPS, "adding_to", method.value), method.value)
        return node

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        node.test = self._periodic(node.test)
        return node

    def _periodic(self, test: ast.expr) -> ast.expr:
        """Tests such as `step % 100 == 0`, `not step % 100` and `step % 100 != 0`, alone or among others."""
        if isinstance(test, ast.BoolOp):
            test.values = list(map(self._periodic, test.values))
        elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test.operand = self._periodic(test.operand)
        elif _compares_a_remainder(test, ast.Eq):
            return self._every(test, test)
        elif _is_remainder(test) or _compares_a_remainder(test, ast.NotEq):
            return ast.UnaryOp(ast.Not(), self._every(ast.UnaryOp(ast.Not(), test), test))
        return test

    def _every(self, is_due: ast.expr, at: ast.expr) -> ast.expr:
        site = ast.Constant(f"{self.file}:{at.lineno}:{at.col_offset}")
        return ast.copy_location(_call(_LOOPS, "every", site, is_due), at)

    def _over(self, items: ast.expr, loop: ast.stmt | ast.expr, yields: bool, *tests: ast.expr) -> ast.expr:
        if isinstance(items, ast.Call) and _passes_on_its_first(items):
            items.args[0] = self._over(items.args[0], loop, yields)  # It is the one that has a length.
            return items
        return ast.copy_location(_call(_LOOPS, "over", items, self._site(loop), ast.Constant(yields), *tests), items)

    def _site(self, node: ast.stmt | ast.expr) -> ast.expr:
        return ast.Constant(self.sites.name(self.file, node.lineno))
