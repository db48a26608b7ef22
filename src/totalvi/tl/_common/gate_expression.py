"""Parsing and evaluation of gate expressions, such as ``"T & CD4+ (CD25+ | CD127<5)"``."""

import operator
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import pandas as pd

from totalvi._antibodies.protein_index import ProteinIndex
from totalvi._utils.names import format_suggestion

_SIGNS = str.maketrans("\u2212\u2013\u207b\u207a", "---+")
_OPERATOR = re.compile(r"[()&|!~,]|(?i:and|or|not)(?=[\s(])")
_OPERATOR_SYNONYMS = {",": "&", "and": "&", "or": "|", "~": "!", "not": "!"}
_CONDITION = re.compile(r"\s*(?P<comparison>[<>]=?)\s*(?P<number>-?\d*\.?\d+(?:e[+-]?\d+)?)|[+-]")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# An antigen's name is matched without its punctuation, so it must not span these.
_TERM_BOUNDARY = re.compile(r"[+<>&|!,()]|-\s")


class Condition(NamedTuple):
    """A comparison of one protein with a number, or with its threshold if that is `None`."""

    protein: str
    compare: Callable[[pd.Series, pd.Series | float], pd.Series]
    number: float | None


class GateReference(NamedTuple):
    """The name of an earlier gate."""

    name: str


class Operation(NamedTuple):
    """``"&"``, ``"|"`` or ``"!"``, and its operands."""

    symbol: str
    operands: list["Expression"]


type Expression = Condition | GateReference | Operation
type Token = Condition | GateReference | str


def _match_terms(
    text: str, proteins: ProteinIndex, gates: Collection[str]
) -> Iterator[tuple[int, Token]]:
    """Yield the length and the token of each gate and condition that `text` starts with."""
    for name in gates:
        if text.startswith(name) and re.match(r"$|[\s()&|,]", text[len(name) :]):
            yield len(name), GateReference(name)
    for match in _CONDITION.finditer(text.translate(_SIGNS)):
        query = text[: match.start()]
        is_valid = query in proteins.names or not _TERM_BOUNDARY.search(query)
        if is_valid and query and (protein := proteins.find_name(query)):
            symbol = match["comparison"] or {"+": ">", "-": "<="}[match[0]]
            number = None if match["number"] is None else float(match["number"])
            yield match.end(), Condition(protein, _COMPARISONS[symbol], number)


def _tokenize(text: str, proteins: ProteinIndex, gates: Collection[str]) -> Iterator[Token]:
    while text := text.strip():
        # Names may hold hyphens and spaces, so the longest match is the intended one.
        if terms := list(_match_terms(text, proteins, gates)):
            length, token = max(terms, key=operator.itemgetter(0))
        elif match := _OPERATOR.match(text):
            length, token = match.end(), _OPERATOR_SYNONYMS.get(match[0].lower(), match[0])
        else:
            name = re.split(r"[\s+<>&|,)]|-(?!\w)", text.translate(_SIGNS))[0]
            hint = (
                f"Follow {name!r} with + or -, or with a comparison such as >10."
                if proteins.find_name(name)
                else format_suggestion(name, [*proteins.names, *gates])
            )
            raise ValueError(f"{text!r} does not start with a condition or an earlier gate. {hint}")
        yield token
        text = text[length:]


def _parse_operand(tokens: list[Token]) -> Expression:
    token = tokens.pop(0) if tokens else "the end"
    if token == "!":
        return Operation("!", [_parse_operand(tokens)])
    if token == "(":
        expression = _parse_disjunction(tokens)
        if not tokens:
            raise ValueError("A parenthesis is not closed.")
        tokens.pop(0)
        return expression
    if isinstance(token, str):
        raise ValueError(f"Expected a condition such as CD3+, got {token!r}.")
    return token


def _parse_disjunction(tokens: list[Token]) -> Expression:
    """Consume `tokens` up to a closing parenthesis. Adjacent operands are joined by ``&``."""
    alternatives = [Operation("&", [_parse_operand(tokens)])]
    while tokens and tokens[0] != ")":
        if tokens[0] == "|":
            alternatives.append(Operation("&", []))
        if tokens[0] in ("|", "&"):
            tokens.pop(0)
        alternatives[-1].operands.append(_parse_operand(tokens))
    return alternatives[0] if len(alternatives) == 1 else Operation("|", [*alternatives])


def parse_expression(text: str, proteins: ProteinIndex, gates: Collection[str]) -> Expression:
    """Parse `text`, which may name `proteins` and the earlier `gates`."""
    tokens = list(_tokenize(text, proteins, gates))
    expression = _parse_disjunction(tokens)
    if tokens:
        raise ValueError("A parenthesis is not opened.")
    return expression


def iterate_conditions(expression: Expression) -> Iterator[Condition]:
    """Yield the conditions of `expression`, without those of the gates that it names."""
    if isinstance(expression, Condition):
        yield expression
    elif isinstance(expression, Operation):
        for operand in expression.operands:
            yield from iterate_conditions(operand)


def find_parent(expression: Expression) -> str | None:
    """Return the first gate that holds every cell of `expression`."""
    if isinstance(expression, Operation) and expression.symbol == "&":
        return next(filter(None, map(find_parent, expression.operands)), None)
    return expression.name if isinstance(expression, GateReference) else None


def evaluate_expression(
    expression: Expression, values: pd.DataFrame, thresholds: pd.DataFrame, gates: pd.DataFrame
) -> pd.Series:
    """Return each cell's membership, or NA where it depends on a protein that the cell lacks."""
    if isinstance(expression, GateReference):
        return gates[expression.name]
    if isinstance(expression, Condition):
        protein, compare, number = expression
        limit = thresholds[protein] if number is None else number
        is_known = (values[protein].notna()) & pd.notna(limit)
        return compare(values[protein], limit).astype("boolean").where(is_known)
    result, *others = (
        evaluate_expression(operand, values, thresholds, gates) for operand in expression.operands
    )
    for other in others:
        result = result & other if expression.symbol == "&" else result | other
    return ~result if expression.symbol == "!" else result
