"""Which code is mutated, and how mutants are drawn from it."""

import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from parso.tree import NodeOrLeaf

SCOPES = {
    "inference": """
        cosmos_ref/api.py cosmos_ref/plan.py cosmos_ref/parts.py cosmos_ref/runtime/engine.py
        cosmos_ref/runtime/components.py cosmos_ref/runtime/pipelines.py cosmos_ref/runtime/runner.py
        cosmos_ref/model/*.py cosmos_ref/generate/*.py cosmos_ref/speed/*.py cosmos_ref/guardrails/*.py
        cosmos_ref/outputs/*.py cosmos_ref/convert/*.py
        cosmos_ref/checkpoint/load.py cosmos_ref/checkpoint/mapped.py cosmos_ref/checkpoint/names.py
        cosmos_ref/checkpoint/extras.py cosmos_ref/samples/media.py cosmos_ref/samples/prompts.py
    """,
    "judges": """
        regression/digest.py regression/trace.py regression/golden/record.py regression/golden/verdict.py
        regression/golden/native_check.py regression/values/closeness.py regression/outputs/*.py
        regression/plugin/fixture.py regression/plugin/comparer.py regression/plugin/unused.py
        regression/plugin/all_skipped.py regression/plugin/native.py regression/plugin/command.py
        regression/rerun/repeat.py regression/keys/check.py regression/keys/live.py regression/keys/values.py
        regression/keys/unfilled.py regression/compare/cases.py regression/compare/lines.py
        regression/compare/reach.py cosmos_ref/runtime/replay.py
    """,
}


@dataclass(frozen=True)
class Mutant:
    """One small change to one file, made by an operator of cosmic-ray."""

    scope: str
    file: str
    line: int
    operator: str
    occurrence: int
    """The index of this mutation among all that the operator can make in the file."""

    def apply(self, text: str) -> str:
        """Return the file's text with the mutation made."""
        return mutate_code(text, plugins.get_operator(self.operator)(), self.occurrence)

    def describe(self, text: str) -> str:
        """Return the mutant's place, and the first line that it changes, before and after."""
        before, after = text.splitlines(), self.apply(text).splitlines()
        changed = (i for i, (old, new) in enumerate(zip(before, after, strict=False)) if old != new)
        at = next(changed, self.line - 1)
        return f"{self.file}:{self.line}\n  - {before[at].strip()}\n  + {after[at].strip()}"


def _is_annotation(node: NodeOrLeaf) -> bool:
    """Return whether a node is part of a type annotation, where the `|` of `int | None` is not worth mutating."""
    while node.parent is not None:
        siblings, kind = node.parent.children, node.parent.type
        before = siblings[siblings.index(node) - 1]
        if (kind in ("tfpdef", "annassign") and before == ":") or (kind == "funcdef" and before == "->"):
            return True
        node = node.parent
    return False


def _sites(scope: str, root: Path, path: Path) -> list[list[Mutant]]:
    """Return, for each place in a file, the mutants that cosmic-ray can make there."""
    file = path.relative_to(root).as_posix()
    nodes = list(ast_nodes(get_ast(path.read_text("utf-8"))))
    sites = defaultdict(list)
    for name in sorted(plugins.operator_names()):
        operator_class = plugins.get_operator(name)
        if operator_class.arguments():  # Such an operator must be configured before it can run.
            continue
        operator = operator_class()
        places = ((node, place) for node in nodes for place in operator.mutation_positions(node))
        for occurrence, (node, place) in enumerate(places):
            if not _is_annotation(node):
                (line, _column), _end = place
                sites[place].append(Mutant(scope, file, line, name, occurrence))
    return [sites[place] for place in sorted(sites)]


def draw(root: Path, count: int, seed: int) -> list[Mutant]:
    """Draw mutants at random, half from each scope. Each place is equally likely, however many mutants it allows."""
    generator, mutants = random.Random(seed), []
    for scope, patterns in SCOPES.items():
        paths = [sorted(root.glob(pattern)) for pattern in patterns.split()]
        if not all(paths):
            raise FileNotFoundError(f"a file of the scope {scope!r} is gone")
        sites = [site for group in paths for path in group for site in _sites(scope, root, path)]
        mutants += [generator.choice(site) for site in generator.sample(sites, count // len(SCOPES))]
    return mutants
