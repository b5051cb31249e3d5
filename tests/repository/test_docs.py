"""Holds the manual to the code: its examples run, and the names, flags, paths and links that it shows exist."""

import re
import shlex
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import cosmos_ref.cli.commands
import noxfile
import regression.cli.commands
from cosmos_ref.cli import main
from regression.cli import parser_for
from tests.project import fails, goldens, run
from tests.support import ROOT, python

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")
every_page = pytest.mark.parametrize("page", PAGES)


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, *languages):
    """Return the page's fenced blocks in these languages, or all of them if none is given."""
    return [block for language, block in FENCE.findall(text_of(page)) if language in languages or not languages]


def inline_code(page):
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", FENCE.sub("", text_of(page)))]


def shell_commands(page):
    """Return the words of each command in a shell block, after a `$` prompt, or in an example `regress.toml`."""
    scripts = blocks(page, "sh", "bash", "shell")
    lines = [line for script in scripts for line in script.replace("\\\n", " ").splitlines()]
    lines += [line for block in blocks(page, "console", "text") for line in re.findall(r"(?m)^\$ (.*)", block)]
    commands = [shlex.split(part, comments=True) for line in lines for part in re.split(r" (?:&&|\|\|?) ", line)]
    for block in blocks(page, "toml"):
        commands += [case["command"] for case in tomllib.loads(block).get("cases", {}).values()]
    return [words for words in commands if words]


# Python blocks


@dataclass(frozen=True)
class Script:
    """The block is executed in an empty folder. `given` defines the names that it assumes, and `then` checks it."""

    given: str = ""
    then: str = ""


@dataclass(frozen=True)
class GoldenTest:
    """The block is a test module. pytest records its golden and then checks it. `given` goes before it."""

    given: str = ""


@dataclass(frozen=True)
class RunBy:
    """Another test reads the block from the page, runs it, and checks more than this file could."""

    test: str


@dataclass(frozen=True)
class OnlyCompiled:
    """The block cannot run without a GPU or real weights."""

    reason: str


MODEL = """
import torch

def Model():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))

def load_model():
    torch.manual_seed(0)
    return Model()

x = inputs = torch.arange(16.0).reshape(2, 8) / 16
"""
TRAINING_CHECKPOINT = """
from tests.support import save_dcp

model = load_model()
save_dcp({"net": model.state_dict(), "net_ema": model.state_dict()}, "run/checkpoints/iter_200")
"""
CUSTOM_OPS = """
import torch

library = torch.library.Library("mylib", "DEF")
library.define("blur(Tensor x) -> Tensor")
library.define("shuffle(Tensor x) -> Tensor")
library.impl("blur", torch.zeros_like, "CPU")  # Wrong on purpose, to show that the registered function runs instead.
library.impl("shuffle", lambda x: x.flip(0), "CPU")
"""
CUSTOM_OPS_ARE_COVERED = """
from regression import portable

with portable():
    assert torch.ops.mylib.shuffle(torch.ops.mylib.blur(torch.tensor([0.0, 2.0, 6.0]))).tolist() == [4, 1, 3]
"""

# For each page, how to run each of its Python blocks, in order.
EXAMPLES = {
    "README.md": [RunBy("tests/repository/test_docs.py")],
    "docs/checkpoints.md": [Script(then="import os; assert os.path.exists('nano-reasoner/config.json')")],
    "docs/goldens.md": [
        RunBy("tests/regression/test_resnet.py"),
        Script(MODEL + "import regression; model = load_model()"),
    ],
    "docs/inference.md": [Script(then="import os; assert os.path.exists('out/sample/vision.jpg')")],
    "docs/keys.md": [Script(MODEL + TRAINING_CHECKPOINT), Script(MODEL + "state = load_model().state_dict()")],
    "docs/memory.md": [Script(MODEL), GoldenTest(MODEL)],
    "docs/portable.md": [Script(MODEL), Script(CUSTOM_OPS, then=CUSTOM_OPS_ARE_COVERED)],
    "docs/tutorial.md": [RunBy("tests/repository/test_tutorial.py")] * 2,
}


def examples(kind):
    return [
        pytest.param(page, index, example, id=f"{page}-{index}")
        for page, listed in EXAMPLES.items()
        for index, example in enumerate(listed)
        if isinstance(example, kind)
    ]


@every_page
def test_every_python_block_has_a_way_to_run(page):
    sources, listed = blocks(page, "python", "py", "pycon"), EXAMPLES.get(page, [])
    assert len(sources) == len(listed), f"give each Python block of {page} an entry in EXAMPLES"
    for source, example in zip(sources, listed, strict=True):
        compile(source, page, "exec")
        if isinstance(example, RunBy):
            assert f'"{page}"' in text_of(example.test), f"{example.test} does not read {page}"
        if isinstance(example, Script):
            assert "def test_" not in source, "executing a test module would not run its tests"


@pytest.mark.parametrize(("page", "index", "example"), examples(Script))
def test_a_script_runs(page, index, example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with torch.random.fork_rng(devices=[]):
        for source in (example.given, blocks(page, "python")[index], example.then):
            exec(source, names)


@pytest.mark.parametrize(("page", "index", "example"), examples(GoldenTest))
def test_a_golden_test_records_and_then_passes(page, index, example, torch_project):
    source = example.given + blocks(page, "python")[index]
    with torch.random.fork_rng(devices=[]):
        for flags in (["--snapshot-update"], []):
            status, output = run(torch_project, *flags, source=source)
            assert status == 0 and goldens(torch_project), output


def test_the_readme_gates_a_model_and_prints_its_verdict(torch_project):
    (example,), (verdict,) = blocks("README.md", "python"), blocks("README.md", "text")
    assert run(torch_project, "--snapshot-update", source=example)[0] == run(torch_project)[0] == 0
    changed = example.replace("(64, 4)", "(64, 4, layer_norm_eps=1e-6)")
    fails(run(torch_project, "--golden-no-recheck", source=changed), verdict)


# Dotted names


def dotted_names(page):
    code = "\n".join([*inline_code(page), *blocks(page)])
    return sorted(set(re.findall(r"(?<![\w./-])(?:regression|cosmos_ref)(?:\.[A-Za-z_]\w*)+", code)))


def is_exported(name):
    package, first, *_ = name.split(".")
    return first in import_module(package).__all__


@every_page
def test_dotted_names_resolve(page):
    """A name must be reachable by attributes from its package, once the modules on its path have been imported.

    Importing it is not enough: a function could hide the module of the same name.
    """
    for name in dotted_names(page):
        package, *attributes = parts = name.split(".")
        with suppress(ModuleNotFoundError):  # The rest of the name is inside the last module that was found.
            for length in range(2, len(parts) + 1):
                import_module(".".join(parts[:length]))
        try:
            reduce(getattr, attributes, import_module(package))
        except AttributeError as error:
            pytest.fail(f"{name}: {error}")


def test_exported_names_need_only_their_package_imported():
    """This takes a fresh process, since other tests have imported the submodules in this one."""
    names = sorted({name for page in PAGES for name in dotted_names(page) if is_exported(name)})
    assert "regression.portable.VERSION" in names
    python("-c", "\n".join(["import cosmos_ref, regression", *names]))


@every_page
def test_modules_shown_with_python_m_are_programs(page):
    code = "\n".join([*inline_code(page), *blocks(page)])
    for name in re.findall(r"-m ((?:regression|cosmos_ref|benchmarks|tools|tests)\b[\w.]*)", code):
        spec = find_spec(name)
        assert spec, name
        if spec.submodule_search_locations:
            assert find_spec(f"{name}.__main__"), name
        else:
            assert '__name__ == "__main__"' in Path(spec.origin).read_text("utf-8"), name


# Commands

PROGRAMS = {"regress": regression.cli.commands, "cosmos-ref": cosmos_ref.cli.commands}
MODULES = {"regression": "regress", "cosmos_ref": "cosmos-ref"}


def our_command(words):
    """Return our program and its arguments, also after `git bisect run` or `torchrun ... -m`. Otherwise None."""
    if words[:3] == ["git", "bisect", "run"]:
        words = words[3:]
    if not words:
        return None
    if words[0] in ("python", "torchrun") and "-m" in words[:-1]:
        module, *arguments = words[words.index("-m") + 1 :]
        words = [MODULES.get(module), *arguments]
    return (words[0], words[1:]) if words[0] in PROGRAMS else None


def parse(program, arguments):
    """Return the exit status of the real parser, which is 0 if it accepts the arguments. Nothing is run."""
    try:
        parser_for(PROGRAMS[program], program, "", arguments).parse_args(arguments)
    except SystemExit as stop:
        return stop.code
    return 0


@every_page
def test_the_parsers_accept_the_commands_in_shell_blocks(page, capsys):
    for program, arguments in filter(None, map(our_command, shell_commands(page))):
        assert parse(program, arguments) == 0, f"{program} {shlex.join(arguments)}\n{capsys.readouterr().err}"


@every_page
def test_the_commands_in_prose_and_their_flags_exist(page, capsys):
    """Prose leaves out required arguments, so these are looked up in the command's help instead of being parsed."""
    for program, arguments in filter(None, (our_command(code.split()) for code in inline_code(page))):
        assert parse(program, [*arguments[:1], "--help"]) == 0, f"{program} {arguments[0]}"
        known = re.findall(r"--[\w-]+", capsys.readouterr().out)
        for flag in re.findall(r"--[\w-]+", " ".join(arguments).partition(" -- ")[0]):
            assert flag in known, f"{program} {arguments[0]} {flag}"


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    """The nox sessions are left out: they are what CI itself runs, and would start this test again."""
    monkeypatch.chdir(tmp_path)
    commands = [words[1:] for words in shell_commands("README.md") if words[0] == "cosmos-ref"]
    assert len(commands) > 3 and all(main(words) == 0 for words in commands)


# Paths and links

# Paths that start otherwise are taken to be in the reader's project, in a checkpoint or in an output folder.
OUR_FOLDERS = tuple(".ci/ .github/ benchmarks/ cosmos_ref/ docs/ golden/tests/ regression/ tests/ tools/".split())


def repository_paths(page):
    words = [word for code in inline_code(page) for word in code.split()]
    words += [word for command in shell_commands(page) for word in command]
    return [word.partition("::")[0] for word in words if word.startswith(OUR_FOLDERS) and "<" not in word]


def module_table_paths(page):
    """Yield a pattern for each name in the first column of a table whose heading is "In `folder/`"."""
    for folder, rows in re.findall(r"(?m)^\| In `([\w/]+/)` \|.*\n((?:\|.*\n)+)", text_of(page)):
        for row in rows.splitlines():
            for name in re.findall(r"`([^`]+)`", row.split("|")[1]):
                yield folder + (name if name.endswith("/") or "." in name else f"{name}.py")


@every_page
def test_repository_paths_exist(page):
    paths = [*repository_paths(page), *module_table_paths(page)]
    assert not [path for path in paths if not ((ROOT / path).exists() or any(ROOT.glob(path)))]


@every_page
def test_links_and_sessions_exist(page):
    text = text_of(page)
    assert all(hasattr(noxfile, name) for name in re.findall(r"nox -s (\w+)", text))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", text):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", path.read_text("utf-8")))
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor


def test_the_index_links_to_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", text_of("docs/README.md")))
    assert linked == {path.name for path in ROOT.glob("docs/*.md")} - {"README.md"}
