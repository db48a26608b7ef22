"""Evaluation of conditions on `obs`, in which the label "0" equals the number 0."""

import ast
import re
from typing import Any

import numpy as np
import pandas as pd

from totalvi.data.setup import Container, has_column, read_obs_column

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]+`|[&|]""")
_OPERATORS = {"&": " and ", "|": " or "}  # The same precedence as in pandas.
_EQUALITY_OPERATORS = (ast.Eq, ast.NotEq, ast.In, ast.NotIn)
_BOOLEANS = {"true": 1.0, "false": 0.0}


def _parse_number(value: Any) -> Any:
    """Return `value` as a number if it is a numeric or boolean string, else unchanged."""
    if not isinstance(value, str):
        return value
    number = _BOOLEANS.get(value.casefold(), pd.to_numeric(value, errors="coerce"))
    return value if np.isnan(number) else float(number)


class _ConditionCompiler(ast.NodeTransformer):
    """Collect the columns of a condition, and convert text that is compared with numbers."""

    def __init__(self, container: Container, cells: pd.Index, argument: str) -> None:
        self.container, self.cells, self.argument = container, cells, argument
        self.columns: dict[str, pd.Series] = {}
        self.quoted_keys: dict[str, str] = {}

    def compile_condition(self, condition: str) -> str:
        """Return an expression for `DataFrame.eval` on :attr:`columns`."""
        tree = ast.parse(_TOKEN.sub(self._replace_token, condition).strip(), mode="eval")
        return ast.unparse(self.visit(tree))

    def _replace_token(self, token: re.Match[str]) -> str:
        if not token[0].startswith("`"):
            return _OPERATORS.get(token[0], token[0])
        identifier = f"_quoted_{len(self.quoted_keys)}"
        self.quoted_keys[identifier] = token[0][1:-1]
        return f" {identifier} "

    def visit_Name(self, node: ast.Name) -> ast.Name:
        key = self.quoted_keys.get(node.id, node.id)
        if node.id not in self.columns and has_column(self.container, key):
            column = read_obs_column(self.container, key, self.cells, allow_missing=True)
            self.columns[node.id] = column.infer_objects().rename(key)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.Compare:
        self.generic_visit(node)
        is_equality = all(isinstance(operator, _EQUALITY_OPERATORS) for operator in node.ops)
        node.left, *node.comparators = self._convert_operands(
            [node.left, *node.comparators], is_equality=is_equality
        )
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("isin", "eq", "ne"):
            node.func.value, *node.args = self._convert_operands(
                [node.func.value, *node.args], is_equality=True
            )
        return node

    def _get_values(self, node: ast.expr) -> list[Any]:
        """Return the distinct values of a column or literal, or `[]` for any other expression."""
        if isinstance(node, ast.Name) and node.id in self.columns:
            return self.columns[node.id].dropna().unique().tolist()
        try:
            literal = ast.literal_eval(node)
        except ValueError:
            return []
        return list(literal) if isinstance(literal, list | tuple | set) else [literal]

    def _convert_operands(self, operands: list[ast.expr], *, is_equality: bool) -> list[ast.expr]:
        """Convert the text in `operands` to numbers if any of them holds a number."""
        values_by_operand = [self._get_values(operand) for operand in operands]
        if not any(
            isinstance(value, int | float | np.number | np.bool_)
            for values in values_by_operand
            for value in values
        ):
            return operands
        return [
            self._convert_operand(operand, values, is_equality=is_equality)
            if any(isinstance(value, str) for value in values)
            else operand
            for operand, values in zip(operands, values_by_operand, strict=True)
        ]

    def _convert_operand(self, node: ast.expr, values: list[Any], *, is_equality: bool) -> ast.expr:
        converted = {value: _parse_number(value) for value in values}
        column = self.columns[node.id] if isinstance(node, ast.Name) else None
        if all(isinstance(value, str) for value in converted.values()):
            description = "" if column is None else f" in obs[{column.name!r}]"
            raise ValueError(
                f"`{self.argument}` compares a number with the text {values[0]!r}{description}. "
                "Compare text with quoted text, and numbers with numbers."
            )
        if column is None:
            literal = [*converted.values()]
            source = repr(literal[0] if isinstance(node, ast.Constant) else literal)
            return ast.parse(source, mode="eval").body
        identifier, numbers = f"_numeric_{len(self.columns)}", column.map(converted)
        self.columns[identifier] = (
            numbers if is_equality else pd.to_numeric(numbers, errors="coerce")
        )
        return ast.Name(identifier)


def evaluate_condition(
    container: Container, cells: pd.Index, condition: str, argument: str = "indices"
) -> pd.Index:
    """Return the `cells` that satisfy `condition`, which has the syntax of `DataFrame.query`."""
    compiler = _ConditionCompiler(container, cells, argument)
    try:
        expression = compiler.compile_condition(condition)
        table = pd.DataFrame(compiler.columns, cells)
        result = table.eval(expression, local_dict={}, global_dict={})
    except (NameError, SyntaxError, TypeError):
        result = None
    if not (isinstance(result, pd.Series) and pd.api.types.is_bool_dtype(result)):
        raise ValueError(
            f"`{argument}` is the text {condition!r}, which is neither a cell name nor a "
            """condition on columns of `obs`, such as "cell_type == 'B'"."""
        )
    return cells[result.to_numpy(bool, na_value=False)]
