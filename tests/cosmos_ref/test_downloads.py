"""Media that samples name by URL, from a local server."""

import json
import re

import numpy as np
import pytest

from cosmos_ref import InputError
from cosmos_ref.cli import main
from cosmos_ref.samples import download
from cosmos_ref.samples.actions import DOMAINS
from tests import media
from tests.support import DATA


class Scripted(media.QuietFiles):
    """`/N/...` fails with status N the first time; `/short` ends early; `/to/URL` redirects."""

    seen = ()

    def do_GET(self):
        self.seen.append((self.path, self.headers["Authorization"]))
        word, _, rest = self.path[1:].partition("/")
        is_first = [path for path, _ in self.seen].count(self.path) == 1
        self.send_response(302 if word == "to" else int(word) if word.isdigit() and is_first else 200)
        self.send_header("Location", rest)
        self.send_header("Content-Length", "9" if word == "short" else "4")
        self.end_headers()
        self.wfile.write(b"data")


def test_downloads_retry_resume_and_keep_the_token_at_home(tmp_path, monkeypatch):
    path = tmp_path / "in/vision.png"
    monkeypatch.setattr(Scripted, "seen", seen := [])
    monkeypatch.setattr(download, "WAITS", (0, 0))
    monkeypatch.setenv("HF_TOKEN", "secret")
    with media.serving(tmp_path, Scripted) as hub, media.serving(tmp_path, Scripted) as other:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub)
        for _ in range(2):
            download.fetch(f"{other}/503/{hub}", path)
        download.fetch(f"{hub}/to/{other}/a b", path)
        assert [token for _, token in seen] == [None, None, "Bearer secret", None]
        for url, attempts in ((f"{other}/404/a", 1), (f"{other}/short", 3)):
            seen.clear()
            with pytest.raises(InputError, match="cannot download"):
                download.fetch(url, path)
            assert len(seen) == attempts
        monkeypatch.setattr(download, "MAX_BYTES", 3)
        with pytest.raises(InputError, match="larger than the limit"):
            download.fetch(f"{other}/large", path)
    assert sorted(file.name for file in path.parent.iterdir()) == ["vision.png", "vision.png.meta"]
    assert path.read_bytes() == b"data"


def serve_examples(folder, url):
    """Upstream's sample files with their host changed to `url`, and a stand-in for each file that they name."""
    for source in (DATA / "inputs").glob("*/*"):
        text = re.sub(r"https://github.com/[^\"]*/inputs/\w+/", f"{url}/", source.read_text("utf-8"))
        (folder / source.name).write_text(text, "utf-8")
        for fields in map(json.loads, text.splitlines() if source.suffix == ".jsonl" else [text]):
            if "vision_path" in fields and not (path := folder / fields["vision_path"].rpartition("/")[2]).exists():
                media.write_video(path) if path.suffix == ".mp4" else media.write_image(path)
            if "action_path" in fields:
                path = folder / fields["action_path"].rpartition("/")[2]
                media.write_actions(path, fields["action_chunk_size"], DOMAINS[fields["domain_name"]].width)
        yield folder / source.name


def test_all_of_upstreams_examples_run_with_media_from_a_server(tmp_path):
    """The flags only make the outputs small."""
    small = "--num-steps 1 --image-size 64 --resolution 64 --max-new-tokens 2 --negative-prompt a --dtype float32"
    with media.serving(tmp_path) as url:
        inputs = [*map(str, serve_examples(tmp_path, url))]
        flags = ["-o", str(tmp_path / "out"), "--checkpoint-path", "tiny-nano", "--device", "cpu", *small.split()]
        assert main(["infer", "-i", *inputs, *flags]) == 0
    records = [json.loads(path.read_text()) for path in tmp_path.glob("out/*/sample_outputs.json")]
    assert (len(inputs), len(records)) == (19, 79)
    for record in records:
        args, (output,) = record["args"], record["outputs"]
        predicts = args["model_mode"] in ("wam", "inverse_dynamics")
        shape = (args["action_chunk_size"], DOMAINS[args["domain_name"]].width) if predicts else ()
        assert np.shape(output["content"].get("action")) == shape
        assert ("sound" in record["md5"]) == (args["name"] in ("t2vs", "i2vs"))
        assert record["guardrails"] == ["blocklist"]
