"""Which of the changed lines of a Python file were run. Comments, docstrings and blank lines are no change."""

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
    """What coverage.py saw of one file."""

    lines: set[int] = field(default_factory=set)
    entered: set[int] = field(default_factory=set)
    """The first lines of the functions that were called."""


def _lines_with_bytecode(code: CodeType) -> Iterator[int]:
    yield from (line for _, _, line in code.co_lines() if line)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _lines_with_bytecode(constant)


def _span(node: ast.stmt | ast.expr) -> range:
    first = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])
    return range(first, (node.end_lineno or node.lineno) + 1)


class Source:
    """A file's lines of code. It raises `SyntaxError` or `ValueError` if the file is not Python that compiles."""

    def __init__(self, path: Path | None, without_tests: bool = False) -> None:
        """None stands for a file that one side lacks. `without_tests` leaves out the functions called `test*`."""
        text = ""
        if path is not None:
            with tokenize.open(path) as file:
                text = file.read()
        tree = ast.parse(text)
        self._with_bytecode = sorted(set(_lines_with_bytecode(compile(tree, "changed", "exec", dont_inherit=True))))
        self.code: dict[int, str] = {}
        """By line number, the line's indentation and tokens."""
        self._statements: dict[int, range] = {}
        self._read_tokens(text)
        self._headers: dict[int, list[range]] = {}
        """By line number, the functions whose signature or whole body is on that line."""
        for node in ast.walk(tree):
            if isinstance(node, _FUNCTIONS):
                body = node.body[0] if isinstance(node.body, list) else node.body
                shares_a_line = (
                    isinstance(node, ast.Lambda) or self._statements.get(body.lineno, range(0)).start == node.lineno
                )
                last = body.lineno if shares_a_line else _span(body).start - 1
                for line in range(_span(node).start, last + 1):
                    self._headers.setdefault(line, []).append(_span(node))
                if without_tests and getattr(node, "name", "").startswith("test"):
                    for line in _span(node):
                        self.code.pop(line, None)

    def _read_tokens(self, text: str) -> None:
        statement: list[tokenize.TokenInfo] = []
        depth = 0
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            depth += (token.type == tokenize.INDENT) - (token.type == tokenize.DEDENT)
            if token.type == tokenize.NEWLINE and statement:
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
        """A `def` or a `lambda` is executed when it is defined, but counts as run only if it was also called."""
        if not all(function.start in executed.entered for function in self._headers.get(line, ())):
            return False
        at = bisect_left(self._with_bytecode, line)
        following = self._with_bytecode[at : at + 1]
        if following == [line]:
            return line in executed.lines
        # A closing bracket or a folded constant runs with its statement, and an `else:` with the line after it.
        statement = self._statements[line]
        start, stop = (bisect_left(self._with_bytecode, end) for end in (statement.start, statement.stop))
        return not executed.lines.isdisjoint(self._with_bytecode[start:stop] or following)


def changed_lines(base: Source, head: Source) -> tuple[list[int], list[int]]:
    """Return base's lines where a change left fewer than there were, and the lines that head added or edited."""
    old, new = list(base.code), list(head.code)
    removed, added = [], []
    matcher = SequenceMatcher(None, list(base.code.values()), list(head.code.values()))
    for tag, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        if tag != "equal":
            added += new[new_start:new_stop]
            if old_stop - old_start > new_stop - new_start:
                removed += old[old_start:old_stop]
    return removed, added
