"""Brings what lies outside the process, such as a generation server, up to date on a resume.

TRL's trainers, and many subclasses, send their weights elsewhere at most once in a step::

    if self.state.global_step != self._last_loaded_step:
        self.vllm_generation.sync_weights()
        self._last_loaded_step = self.state.global_step

If an evaluation has run that block before the save, the restored attribute keeps the next step from running it, and
the new server has the base model. To leave the attribute unrestored would be wrong for a block that changes something
inside the process, which would then change twice. So a resume runs the block once, with the weights loaded, and then
restores everything. What the block has done outside stays, and what it has done inside is overwritten.
"""

import ast
import builtins
import inspect
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from transformers import Trainer, TrainerCallback

log = logging.getLogger(__name__)


class _Block(NamedTuple):
    """Holds some statements that run at most once in a step, and the attribute that says when they last did."""

    owner: Any
    attribute: str
    function: Any
    statements: list[ast.stmt]  # with the plain assignments of the local variables that they use


class Mirrors:
    """Finds the once-a-step blocks in the methods of a Trainer's subclass and callbacks that run before the update."""

    def __init__(self, trainer: Any, callbacks: Mapping[str, Any]) -> None:
        self._trainer = trainer
        self._blocks: dict[str, _Block] = {}
        owners = [("trainer", trainer, {"training_step", "compute_loss", "_prepare_inputs"})]
        owners += [(name, callback, {"on_step_begin"}) for name, callback in callbacks.items()]
        for name, owner, entries in owners:
            for function, tree in _methods(type(owner), entries):
                for attribute, statements in _guarded(tree):
                    block = _Block(owner, attribute, function, statements)
                    if _free_names(statements) <= self._variables(block).keys() | vars(builtins).keys():
                        self._blocks.setdefault(f"{name}.{attribute}", block)

    def up_to_date(self) -> list[str]:
        """Name the once-a-step blocks that have run in this step: their guard attribute equals ``global_step``.

        It is called at every step, so it must be cheap.
        """
        step = self._trainer.state.global_step
        values = ((name, getattr(block.owner, block.attribute, None)) for name, block in self._blocks.items())
        return [name for name, value in values if isinstance(value, int) and value == step]

    def run_again(self, names: Collection[str] | None) -> None:
        """Run the named once-a-step blocks again, or all of them if ``names`` is None (the checkpoint has no list)."""
        for name, block in self._blocks.items():
            if names is None or name in names:
                log.info(
                    "Running the once-a-step code that sets %s again, since it may update something outside this "
                    "process, such as a generation server.",
                    name,
                )
                module = ast.Module(block.statements, [])
                exec(compile(module, block.function.__code__.co_filename, "exec"), self._variables(block))

    def _variables(self, block: _Block) -> dict[str, Any]:
        """Return the variables with which to run a block outside its method: globals, closure and known arguments.

        Those that depend on a batch are missing.
        """
        trainer, code = self._trainer, block.function.__code__
        parameters = [*inspect.signature(block.function).parameters]
        known = {"model": trainer.model_wrapped}
        if block.owner is not trainer:
            known = {"model": trainer.model, "args": trainer.args, "state": trainer.state, "control": trainer.control}
            known["kwargs"] = {"model": trainer.model}
        own = {*code.co_varnames, *code.co_cellvars}
        variables = {name: value for name, value in block.function.__globals__.items() if name not in own}
        for name, cell in zip(code.co_freevars, block.function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                variables[name] = cell.cell_contents
        return variables | {name: known[name] for name in parameters if name in known} | {parameters[0]: block.owner}


def _methods(kind: type, entries: set[str]) -> Iterator[tuple[Any, ast.FunctionDef]]:
    """Yield the ``entries`` methods as each subclass defines them, and then the methods that those refer to."""
    bases = [base for base in kind.__mro__ if base not in (Trainer, TrainerCallback)]
    waiting, seen = sorted(entries), set(entries)
    for name in waiting:
        for function in (
            inspect.unwrap(vars(base)[name]) for base in bases if inspect.isfunction(vars(base).get(name))
        ):
            with suppress(OSError, SyntaxError, TypeError):  # it has no source
                tree = _parsed(function)
                if isinstance(tree, ast.FunctionDef) and tree.args.args and "expmgr." not in function.__module__:
                    named = _attributes(tree, tree.args.args[0].arg) - seen
                    seen |= named
                    waiting += sorted(named)
                    yield function, tree


def _parsed(function: Any) -> ast.stmt:
    lines, first = inspect.getsourcelines(function)
    if not lines[0][0].isspace():
        return ast.increment_lineno(ast.parse("".join(lines)), first - 1).body[0]
    # Under an `if`, since a long string in an indented method need not be indented itself.
    outer: Any = ast.increment_lineno(ast.parse("".join(["if True:\n", *lines])), first - 2).body[0]
    statement: ast.stmt = outer.body[0]
    return statement


def _guarded(method: ast.FunctionDef) -> Iterator[tuple[str, list[ast.stmt]]]:
    """Yield each block that an ``if`` guards by an attribute which the block itself assigns, with that attribute."""
    owner = method.args.args[0].arg
    for node in ast.walk(method):
        if not isinstance(node, ast.If):
            continue
        body = node.body
        if node in method.body and isinstance(body[0], ast.Return):  # the rest of the method is what it guards
            body = method.body[method.body.index(node) + 1 :]
        assigned = {name for each in body if isinstance(each, ast.Assign) for name in _stored(each, owner)}
        aliases = [each for each in method.body if each.lineno < node.lineno and _is_an_alias(each)]
        for alias in reversed(aliases):
            if _bound_names([alias]) & _free_names(body):
                body = [alias, *body]
        while body and isinstance(body[-1], ast.Return):
            body = body[:-1]
        nodes = [each for statement in body for each in ast.walk(statement)]
        names_the_step = any(isinstance(each, ast.Attribute) and each.attr == "global_step" for each in nodes)
        if names_the_step and _stands_alone(body):
            yield from ((name, body) for name in sorted(assigned & _attributes(node.test, owner)))


def _stands_alone(statements: list[ast.stmt]) -> bool:
    """Tell whether statements can run outside their method, which a ``return`` or a bare ``super()`` cannot."""
    try:
        compile(ast.Module(statements, []), "", "exec")
    except SyntaxError:
        return False
    return "super" not in _free_names(statements)


def _is_an_alias(statement: ast.stmt) -> bool:
    """Tell whether a statement only gives something a shorter name, as ``step = self.state.global_step`` does."""
    plain = ast.Assign, ast.Name, ast.Attribute, ast.expr_context
    return all(isinstance(node, plain) for node in ast.walk(statement))


def _stored(assignment: ast.Assign, owner: str) -> set[str]:
    return {name for target in assignment.targets for name in _attributes(target, owner)}


def _attributes(tree: ast.AST, owner: str) -> set[str]:
    found = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {node.attr for node in found if isinstance(node.value, ast.Name) and node.value.id == owner}


def _bound_names(statements: list[ast.stmt]) -> set[str]:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    return names | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _free_names(statements: list[ast.stmt]) -> set[str]:
    """Return the names that the statements read before they have set them."""
    free, bound = set[str](), set[str]()
    for statement in statements:
        nodes = list(ast.walk(statement))
        read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        read |= {n.target.id for n in nodes if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)}
        own = _bound_names([statement])
        is_simple = isinstance(statement, ast.AugAssign | ast.Assign)
        inner = {name for n in nodes if isinstance(n, ast.comprehension) for name in _bound_names([ast.Expr(n.target)])}
        free |= read - bound - (inner if is_simple else own)
        bound |= own
    return free
