"""Guards: the conditions on the tile counts under which an exported graph equals its network.

`torch.export` records a guard as a SymPy expression for each branch that depends on a tile count.
The guards are stored as JSON, so that evaluating them needs neither SymPy nor `eval`.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

type Expression = int | list[Any]  # a constant, or [operation, *operands]

TILE_COUNT = "TileCount"  # the operation whose operand is the index of a scale
OPERATIONS: dict[str, Callable[..., int]] = {  # by the name of SymPy's class
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": min,
    "Max": max,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
}


def serialize_expression(expression: Any, scale_indices: Mapping[Any, int]) -> Expression:
    """Convert a SymPy `expression` of the tile counts to its JSON form.

    `scale_indices` maps the SymPy symbol of each tile count to the index of its scale.
    """
    if expression.is_Integer:
        return int(expression)
    if expression in scale_indices:
        return [TILE_COUNT, scale_indices[expression]]
    if (name := type(expression).__name__) not in OPERATIONS:
        raise NotImplementedError(f"unsupported {name} in a guard: {expression}")
    return [name, *(serialize_expression(operand, scale_indices) for operand in expression.args)]


def satisfies_guards(tile_counts: Sequence[int], guards: Iterable[Expression]) -> bool:
    """Return whether `tile_counts`, one per scale, satisfy all `guards`.

    The guards are evaluated in order, because an earlier guard may prevent a division by zero.
    """

    def evaluate_expression(expression: Expression) -> int:
        if isinstance(expression, int):
            return expression
        name, *operands = expression
        if name == TILE_COUNT:
            return tile_counts[int(operands[0])]
        return OPERATIONS[name](*map(evaluate_expression, operands))

    return all(map(evaluate_expression, guards))
