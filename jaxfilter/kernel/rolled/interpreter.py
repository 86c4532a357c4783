"""Evaluate a jaxpr on tables, and so write its code."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxfilter.kernel.graph import BOOL, INDEX, Node, clip, where
from jaxfilter.kernel.jaxprs import called, checked, count_operations, rule_for, scan_arguments
from jaxfilter.kernel.program import Buffer
from jaxfilter.kernel.rolled.rules import CHEAP, RULES
from jaxfilter.kernel.rolled.statements import Block, Statement
from jaxfilter.kernel.rolled.tables import ALIGNMENT, GUARD, Code, Table, held, number
from jaxfilter.kernel.streams import Place, evaluated, is_long

# It bounds the depth of Python's recursion.
_DEAREST = 100


@dataclasses.dataclass
class RolledProgram:
    """For one series. Its memory is `scratch_bytes`, and then `tape_bytes` for each step."""

    body: list
    buffers: list[Buffer]
    operations: int
    tape_bytes: int
    spare_steps: int
    scratch_bytes: int


def build(jaxpr: ClosedJaxpr, buffers: list[Buffer], platform: str, lanes: int) -> RolledProgram:
    code, count = Code(platform, lanes), len(jaxpr.in_avals)
    blocks = [Block(x.shape, x.dtype, x) for x in buffers]
    results = evaluate(code, jaxpr, [*map(held, blocks[:count])], blocks[count:])
    for block, result in zip(blocks[count:], results, strict=True):
        code.assign(block, result)
    tape = code.tape_bytes + (GUARD // ALIGNMENT if code.tape_bytes else 0)
    scratch = code.scratch_bytes + GUARD
    return RolledProgram(
        code.body, buffers, count_operations(jaxpr), tape, code.spare_steps, scratch
    )


@functools.lru_cache(64)
def can_hold(jaxpr: Jaxpr) -> bool:
    """Whether there is a rule for each of its operations, and room for each array."""
    code = Code("cpu", 1)
    try:
        evaluate(code, jaxpr, [held(code.allocate(checked(x.aval))) for x in jaxpr.invars])
    except Exception:  # as when its code is generated, any failure leaves it to XLA
        return False
    return True


def evaluate(
    code: Code,
    closed: Any,
    arguments: Sequence[Table],
    destinations: Sequence[Block | None] = (),
    carried: Collection[Block] = (),
) -> list[Table]:
    """The results. A scan writes its rows straight to their `destinations`, if they have any.

    The blocks that a loop has `carried` in may be overwritten where they are used only once.
    """
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    readers = [*(x.invars for x in jaxpr.eqns), jaxpr.outvars]
    uses = collections.Counter(x for atoms in readers for x in _variables(atoms))
    pairs = zip(jaxpr.outvars, destinations, strict=False)
    homes, values = {x: block for x, block in pairs if not isinstance(x, Literal)}, {}

    def bind(variables: Sequence, tables: Sequence[Table]) -> None:
        for variable, table in zip(variables, tables, strict=True):
            is_dear = table.cost > (CHEAP if uses[variable] > 1 else _DEAREST)
            values[variable] = code.stored(table) if is_dear else table

    def read(atom: Any) -> Table:
        is_literal = isinstance(atom, Literal)
        return _constant(np.asarray(atom.val, atom.aval.dtype)) if is_literal else values[atom]

    bind([*jaxpr.constvars, *jaxpr.invars], [*map(_constant, constants), *arguments])
    spare = {values[x].block for x in jaxpr.invars if uses[x] == 1} & {*carried}
    for equation in jaxpr.eqns:
        inputs, wanted = [*map(read, equation.invars)], [*map(homes.get, equation.outvars)]
        own = {values[x].block for x in _variables(equation.invars) if x in jaxpr.invars} & spare
        bind(equation.outvars, _apply(code, equation, inputs, wanted, own))
    return [*map(read, jaxpr.outvars)]


def _variables(atoms: Sequence) -> set:
    return {x for x in atoms if not isinstance(x, Literal)}


def _apply(code: Code, equation: JaxprEqn, inputs: list, wanted: list, spare: set) -> list[Table]:
    name, params = equation.primitive.name, equation.params
    outs = [checked(x.aval) for x in equation.outvars]
    if (inner := called(equation)) is not None:
        return evaluate(code, inner, inputs, wanted)
    if name == "scan":
        return _scan(code, outs, inputs, wanted, params)
    if name == "while":
        return _while(code, inputs, params)
    if name == "cond":
        return _cond(code, outs, inputs, spare, params["branches"])
    if equation.primitive.multiple_results:
        return rule_for(equation, RULES)(code, outs, *inputs, **params)
    return [rule_for(equation, RULES)(code, *outs, *inputs, **params)]


def _constant(array: Any) -> Table:
    array = np.asarray(checked(array))
    if len({x.tobytes() for x in array.flat}) == 1:
        return dataclasses.replace(number(array.flat[0], array.dtype), shape=array.shape)
    return held(Block(array.shape, array.dtype, array.tobytes()))


def _scalar(dtype: np.dtype, function: Any, *tables: Table) -> Table:
    return Table((), dtype, lambda at, _: function(at, *(x.entry(at, ()) for x in tables)))


def _own_block(code: Code, table: Table) -> Block:
    code.assign(block := code.allocate(table), table)
    return block


def _settled(code: Code, tables: Sequence[Table]) -> list[Table]:
    """So that a loop does not compute them at every turn."""
    return [code.stored(x) if x.cost else x for x in tables]


def _cond(code: Code, outs: list, inputs: list, spare: set, branches: Sequence) -> list[Table]:
    """Where one branch passes on a `spare` block as it is, the others write to that block."""
    index, *operands = inputs
    index = _scalar(index.dtype, lambda _, x: clip(x, 0, len(branches) - 1), index)
    if (known := index.entry(code.statement(), ())).op == "constant":
        return evaluate(code, branches[known.detail], operands)
    flags = [
        _own_block(code, _scalar(BOOL, lambda _, x, i=i: x.equals(i), index))
        for i in range(len(branches))
    ]
    blocks: list[Any] = [None] * len(outs)
    for jaxpr in (x.jaxpr for x in branches):
        given = {x: table.block for x, table in zip(jaxpr.invars, operands, strict=True)}
        for i, result in enumerate(jaxpr.outvars):
            if not (isinstance(result, Literal) or blocks[i]) and given.get(result) in spare:
                spare.remove(block := given[result])
                blocks[i] = block
    blocks = [block or code.allocate(out) for block, out in zip(blocks, outs, strict=True)]
    for flag, branch in zip(flags, branches, strict=True):
        with code.guarded(flag, repeats=False):
            code.assign_together(blocks, evaluate(code, branch, operands))
    return [*map(held, blocks)]


def _while(code: Code, inputs: list, params: dict) -> list[Table]:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    constants, blocks = (
        _settled(code, inputs[:second]),
        [_own_block(code, x) for x in inputs[second:]],
    )
    carry = [*map(held, blocks)]

    def ask() -> Table:
        """Under an inner `vmap` there are several answers, each for its own part of the carry."""
        return evaluate(code, params["cond_jaxpr"], [*constants[:first], *carry])[0]

    answers = held(asked := _own_block(code, ask()))

    def goes_on() -> Table:
        axes = tuple(range(len(asked.shape)))
        return (
            RULES["reduce_or"](code, number(False, BOOL), answers, axes=axes) if axes else answers
        )

    def chosen(new: Table, old: Table) -> Table:
        def entry(at: Statement, place: Place) -> Node:
            answer = answers.entry(at, place[: len(asked.shape)])
            return where(answer, new.entry(at, place), old.entry(at, place))

        return Table(new.shape, new.dtype, entry) if asked.shape else new

    with code.guarded(flag := _own_block(code, goes_on()), repeats=True):
        found = evaluate(code, params["body_jaxpr"], [*constants[first:], *carry], carried=blocks)
        code.assign_together(blocks, [*map(chosen, found, carry)])
        code.assign(asked, ask())
        code.assign(flag, goes_on())
    return carry


def _scan(code: Code, outs: list, inputs: list, wanted: list, params: dict) -> list[Table]:
    (constants, carry, rows), length = scan_arguments(inputs, params), params["length"]
    constants, blocks = _settled(code, constants), [_own_block(code, x) for x in carry]
    pairs = [*zip(wanted, outs, strict=True)][len(carry) :]
    tables = [block or code.allocate(out) for block, out in pairs]
    turn = held(counter := _own_block(code, number(0, INDEX)))

    def count(at: Statement) -> Node:
        return at.steps.like(evaluated(length, at.steps))

    def step(at: Statement, turn: Node) -> Node:
        if not is_long(length):
            at.ranges[turn] = 0, length - 1
        return count(at) - 1 - turn if params["reverse"] else turn

    index, goes_on = _scalar(INDEX, step, turn), _scalar(BOOL, lambda at, x: x < count(at), turn)
    with code.guarded(flag := _own_block(code, goes_on), repeats=True):
        arguments = [*constants, *map(held, blocks), *(_row(x, index) for x in rows)]
        found = evaluate(code, params["jaxpr"], arguments, carried=blocks)
        for table, row in zip(tables, found[len(blocks) :], strict=True):
            code.assign(table, row, index)
        code.assign_together(blocks, found[: len(blocks)])
        code.assign(counter, _scalar(INDEX, lambda _, x: x + 1, turn))
        code.assign(flag, goes_on)
    return [*map(held, [*blocks, *tables])]


def _row(x: Table, index: Table) -> Table:
    return Table(
        x.shape[1:], x.dtype, lambda at, place: x.entry(at, (index.entry(at, ()), *place)), x.cost
    )
