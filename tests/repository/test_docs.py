"""The manual's commands and examples are run as they are printed, and its links lead somewhere."""

import re
import shlex

import pytest

import noxfile
from cosmos_ref.cli import main
from tests.project import fails, run
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def test_the_readme_gates_a_model_and_prints_its_verdict(torch_project):
    (example,), (verdict,) = blocks("README.md", "python"), blocks("README.md", "text")
    assert run(torch_project, "--snapshot-update", source=example)[0] == run(torch_project)[0] == 0
    changed = example.replace("(64, 4)", "(64, 4, layer_norm_eps=1e-6)")
    fails(run(torch_project, "--golden-no-recheck", source=changed), verdict)


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    """The nox sessions are what CI itself runs, and would start this test again."""
    monkeypatch.chdir(tmp_path)
    lines = [shlex.split(line, comments=True) for block in blocks("README.md", "sh") for line in block.splitlines()]
    commands = [words[1:] for words in lines if words[0] == "cosmos-ref"]
    assert len(commands) > 3 and all(main(words) == 0 for words in commands)


def test_inference_from_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/inference.md", "python")[0], {})
    assert (tmp_path / "out/sample/vision.jpg").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_sessions_exist(page):
    text = page.read_text("utf-8")
    assert all(hasattr(noxfile, name) for name in re.findall(r"nox -s (\w+)", text))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor
