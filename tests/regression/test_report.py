"""`regress report`, read as text and as Chromium shows it."""

import json
import re
import shutil
import subprocess
from html import unescape

import numpy as np
import pytest

from regression.cli import main
from regression.report import Section, write
from regression.report.views import of_values
from tests.project import fails, run

CASE = """
import torch
from regression import stage

class Painter(torch.nn.Module):
    def forward(self, x, step):
        return x * (GAIN if step >= 2 else 0.95)

GAIN, WORD, SIZE = 0.95, "circle", 1 << 20

def test_case(golden):
    y, x = torch.meshgrid(torch.arange(64), torch.arange(96), indexing="ij")
    image = torch.stack([((x - 48) ** 2 + (y - 32) ** 2 < 500) * 1.0, x / 96, y / 64])
    model = torch.nn.ModuleDict({"painter": Painter()})
    for step in range(4):
        image = model.painter(image, step)
        stage("canvas", image)
    golden.memory({"tower": 3 << 20, "<b>vae</b>": SIZE})
    assert {
        "image": image,
        "video": torch.stack([image.roll(8 * i, 2) for i in range(5)], 1),
        "text": f"a red {WORD} <script>document.title = 'run'</script>",
        "action": torch.arange(24.0).view(6, 4).clamp(max=GAIN * 20),
        "latents": image.flatten(),
    } == golden
"""
CHANGED = CASE.replace('0.95, "circle", 1 << 20', '0.8, "square", 0')
# The page allows no script, so a frame around it looks at what the browser made of it.
VIEWER = """<iframe src="report.html" width="1200" onload="
const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
document.body.textContent = JSON.stringify({
  title: page.title, widths: all('img').map(x => x.naturalWidth), bars: all('svg rect').map(x => x.getBBox().height),
  removed: all('del').map(x => x.textContent), foreign: all('script, b').length,
  overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth})"></iframe>"""


@pytest.fixture
def failed(torch_project, monkeypatch):
    monkeypatch.setattr("regression.rerun.repeat.Repeater.check", lambda *_: None)
    assert run(torch_project, "--snapshot-update", source=CASE)[0] == 0
    fails(run(torch_project, source=CHANGED), "code changed", "memory of <b>vae</b>: -1,048,576 bytes")
    return torch_project


def report(project, *arguments):
    assert main(["report", *arguments]) == 0
    return (project.path / ".regress/report.html").read_text("utf-8")


def test_the_page_says_what_it_was_made_from(failed, tmp_path):
    whole = report(failed)
    assert whole.count("From the whole expected and actual values") == 5 and "thumbnail" not in whole
    assert "Where the difference begins: canvas #3" in whole and re.search(
        r"image: PSNR \d+\.\d dB, SSIM 0\.\d+", whole
    )
    assert "Memory per module" in whole and "-1,048,576" in whole
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', whole))
    assert report(failed, shutil.make_archive(str(tmp_path / "artifact"), "zip", failed.path / ".regress")) == whole
    shutil.rmtree(failed.path / ".regress")  # As in CI, where the golden is all that is known.
    assert "No failed comparison" in report(failed)
    run(failed)
    sketched = report(failed)
    assert "From the whole" not in sketched and "image: thumbnails: PSNR" in sketched
    for basis in ("describe thumbnails, not the output", "the whole text", "every value", "only 48 of the values"):
        assert basis in sketched
    (failed.path / "golden/test_it/test_case.json").unlink()
    run(failed)
    assert report(failed).count("no golden has this output") == 5


@pytest.mark.parametrize("shared", [-np.inf, np.nan])
def test_a_mask_that_both_sides_have_is_no_difference(shared):
    expected, actual = np.array([shared, 1, 2, 3]), np.array([shared, 1, 5, 3])
    _, *rows = of_values("logits", expected, actual).tables["Largest differences"]
    assert [[text for text, _ in row] for row in rows] == [["[2]", "2", "5", "+3"]]
    _, *rows = of_values("table", expected.reshape(2, 2), actual.reshape(2, 2)).tables["Actual"]
    assert [text for row in rows for text, marked in row if marked] == ["5"]


def test_an_empty_table_is_shown():
    assert of_values("boxes", np.zeros((0, 4)), np.zeros((0, 4), "float32")).texts["Difference"]


def test_names_and_prompts_stay_text(tmp_path):
    text = '"><script>{{ 1 + 1 }}</script>'
    views = [of_values(text, text, f"a {text}")]
    write(tmp_path / "a.html", [Section(text, text, text, text, None, views, [(text, 1, 2)], [text])] * 2)
    page = (tmp_path / "a.html").read_text("utf-8")
    assert "<script" not in page and unescape(page).count(text) >= 20


def test_in_chromium(failed, tmp_path):
    if not (chromium := next(filter(shutil.which, ("chromium", "chromium-browser", "google-chrome")), None)):
        pytest.skip("NOT RUN: the report in a browser needs chromium on PATH")
    report(failed)
    (viewer := failed.path / ".regress/viewer.html").write_text(VIEWER)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox"  # Chromium has none as root, nor on Ubuntu 24.04. The page is this test's own.
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}", viewer.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    seen = json.loads(unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (seen["title"], seen["foreign"], seen["overflows"]) == ("Regression report", 0, False)
    assert seen["widths"] == [96] * 12 and seen["removed"] == ["circle"]
    assert 0 < seen["bars"][0] < seen["bars"][1]
