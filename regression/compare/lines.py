"""Finds the changed lines of a Python file, and tells which ran. Comments, docstrings and blank lines do not count."""

import ast
import io
import tokenize
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from types import CodeType

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


@dataclass
class Executed:
    """The lines of one file that ran, as coverage.py measured them."""

    lines: set[int] = field(default_factory=set)
    entered: set[int] = field(default_factory=set)
    """The first lines of the functions that were called."""


def _lines_with_bytecode(code: CodeType) -> Iterator[int]:
    yield from (line for _, _, line in code.co_lines() if line)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _lines_with_bytecode(constant)


def _span(node: ast.stmt | ast.expr) -> range:
    """Return the line numbers of a node, including its decorators."""
    first = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])
    return range(first, (node.end_lineno or node.lineno) + 1)


class Source:
    """The lines of code of a Python file. Raises `SyntaxError` or `ValueError` if the file does not compile."""

    def __init__(self, path: Path | None, without_tests: bool) -> None:
        """`path` is None if this side lacks the file. `without_tests` leaves out the functions called `test*`."""
        text = ""
        if path is not None:
            with tokenize.open(path) as file:
                text = file.read()
        tree = ast.parse(text)
        self._with_bytecode = sorted(set(_lines_with_bytecode(compile(tree, "changed", "exec", dont_inherit=True))))
        self.code: dict[int, str] = {}
        """Line number -> the line's indentation depth and tokens, as one string."""
        self._statements: dict[int, range] = {}
        """Line number -> all lines of the statement that it belongs to."""
        self._read_tokens(text)
        self._headers: dict[int, list[range]] = {}
        """Line number -> the spans of the functions whose signature or whole body is on that line."""
        for node in ast.walk(tree):
            if isinstance(node, _FUNCTIONS):
                body = node.body[0] if isinstance(node.body, list) else node.body
                body_statement = self._statements.get(body.lineno, range(0))
                body_is_inline = isinstance(node, ast.Lambda) or body_statement.start == node.lineno
                header_end = body.lineno if body_is_inline else _span(body).start - 1
                for line in range(_span(node).start, header_end + 1):
                    self._headers.setdefault(line, []).append(_span(node))
                if without_tests and getattr(node, "name", "").startswith("test"):
                    for line in _span(node):
                        self.code.pop(line, None)

    def _read_tokens(self, text: str) -> None:
        statement: list[tokenize.TokenInfo] = []
        depth = 0
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.INDENT:
                depth += 1
            elif token.type == tokenize.DEDENT:
                depth -= 1
            elif token.type == tokenize.NEWLINE and statement:
                lines = range(statement[0].start[0], statement[-1].end[0] + 1)
                is_docstring = all(part.type == tokenize.STRING and part.string[0] not in "fF" for part in statement)
                if not is_docstring:
                    self._statements |= dict.fromkeys(lines, lines)
                    for part in statement:
                        for line, piece in enumerate(part.string.split("\n"), part.start[0]):
                            self.code[line] = f"{self.code.get(line, depth)} {piece}"
                statement = []
            elif token.type not in (*_NOT_CODE, tokenize.NEWLINE):
                statement.append(token)

    def ran(self, line: int, executed: Executed) -> bool:
        """Whether a line ran. A line with a `def` or a `lambda` counts only if that function was also called."""
        if not all(function.start in executed.entered for function in self._headers.get(line, ())):
            return False
        at = bisect_left(self._with_bytecode, line)
        following = self._with_bytecode[at : at + 1]
        if following == [line]:
            return line in executed.lines
        # This line has no bytecode. A closing bracket or a folded constant counts as run if its statement ran, and
        # an `else:` if the next line with bytecode ran.
        statement = self._statements[line]
        start, stop = (bisect_left(self._with_bytecode, end) for end in (statement.start, statement.stop))
        return not executed.lines.isdisjoint(self._with_bytecode[start:stop] or following)


def changed_lines(base: Source, head: Source) -> tuple[list[int], list[int]]:
    """Return the removed lines, as base numbers them, and the added or edited lines, as head numbers them.

    A block of base's lines counts as removed only if fewer lines took its place.
    """
    old, new = list(base.code), list(head.code)
    removed, added = [], []
    matcher = SequenceMatcher(None, list(base.code.values()), list(head.code.values()))
    for tag, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        if tag != "equal":
            added += new[new_start:new_stop]
            if old_stop - old_start > new_stop - new_start:
                removed += old[old_start:old_stop]
    return removed, added
