"""Fetches the media that samples name by URL."""

import json
import logging
import time
from contextlib import suppress
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.parse import quote, urlsplit
from urllib.request import Request, urlopen

from ..errors import InputError
from .schema import Sample, suffix_of

MAX_BYTES = 4 << 30
IDLE_SECONDS, TOTAL_SECONDS = 30, 1800
WAITS = (1, 4, 16)
"""The seconds to wait before each retry."""
log = logging.getLogger(__name__)


def _request(url: str) -> Request:
    """Build the request. The Hugging Face token goes only to the Hub's own endpoint, and never follows a redirect."""
    from huggingface_hub import constants, get_token

    request = Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"))
    if urlsplit(url)[:2] == urlsplit(constants.ENDPOINT)[:2] and (token := get_token()):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request


def _attempt(url: str, path: Path) -> None:
    """Download `url` to `path` once, within the limits on size and time."""
    deadline = time.monotonic() + TOTAL_SECONDS
    with urlopen(_request(url), timeout=IDLE_SECONDS) as response, path.open("wb") as file:
        promised = response.length or 0
        while chunk := response.read1(1 << 20):
            file.write(chunk)
            if max(promised, file.tell()) > MAX_BYTES:
                raise InputError(f"{url} is larger than the limit of {MAX_BYTES} bytes")
            if time.monotonic() > deadline:
                raise InputError(f"{url} did not arrive within {TOTAL_SECONDS} seconds")
        if file.tell() < promised:
            raise IncompleteRead(b"", promised - file.tell())


def fetch(url: str, path: Path) -> None:
    """Download to `path`, unless the `.meta` file beside it says that it holds this URL already."""
    meta = path.with_name(f"{path.name}.meta")
    with suppress(OSError, ValueError):
        if path.is_file() and json.loads(meta.read_bytes()) == {"url": url}:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=path.parent) as staging:
        for wait in (*WAITS, None):
            try:
                _attempt(url, Path(staging, path.name))
                break
            except (OSError, HTTPException, UnicodeError) as error:
                final = isinstance(error, HTTPError) and error.code < 500 and error.code not in (408, 429)
                if final or wait is None:
                    raise InputError(f"cannot download {url}: {error}") from None
                log.warning("%s: %s; trying again in %d s", url, error, wait)
                time.sleep(wait)
        meta.unlink(missing_ok=True)
        Path(staging, path.name).replace(path)
    meta.write_text(json.dumps({"url": url}), encoding="utf-8")


def local_path(field: str, url: str, folder: Path) -> Path:
    """Return the path in `folder` that the URL in a sample's `field` is downloaded to."""
    return folder.absolute() / f"{field.removesuffix('_path')}{suffix_of(url)}"


def with_local_media(sample: Sample, folder: Path) -> Sample:
    """Download the URLs that the sample reads into `folder`, and return a copy that names the local files."""
    local = {}
    for field, media in sample.media.items():
        if "://" in media:
            local[field] = str(local_path(field, media, folder))
            fetch(media, Path(local[field]))
    return sample.model_copy(update=local)
