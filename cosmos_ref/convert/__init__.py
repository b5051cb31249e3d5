"""Converts a checkpoint to another layout in one process, a tensor at a time. A failed conversion leaves no output."""

import os
from pathlib import Path
from typing import Literal

from regression import KeyReport, check_keys
from regression.checkpoint import read_contents

from ..checkpoint.export import staged
from ..checkpoint.extras import match_encoder
from ..checkpoint.load import DTYPES, match_network
from ..checkpoint.source import find_checkpoint
from ..errors import InputError
from ..parts import Parts
from .collect import REASONER, Source, collect_source, with_generator
from .layouts import LAYOUTS, Written

Target = Literal["dcp", "published", "export", "transformers"]


def _check(folder: Path, source: Source, written: Written) -> KeyReport:
    """Check that the written tensors have the intended keys, and that `folder` describes the source's model.

    Return the key coverage of the network, or raise `InputError` with every fault that was found.
    """
    for contents in source.read_from:
        contents.check_unchanged()
    found, expected = find_checkpoint(folder), source.checkpoint
    report = match_network(found, Parts() if expected.has_generator else REASONER).report
    reports = [check_keys({key: t.like for key, t in held.items()}, place) for place, held in written.items()]
    if source.encoder:
        reports.append(match_encoder(found).report)
    faults = [each.text(limit=10) for each in (*reports, report) if not each.ok]
    for name in ("vae", "sound_tokenizer"):
        if (folder / name).is_dir():
            faults += read_contents(folder / name).faults
    if expected.has_generator:
        for name in ("config", "fixed_sigmas"):
            if getattr(found, name) != getattr(expected, name):
                faults.append(f"its {name} differs")
    if faults:
        raise InputError("\n".join(["the result failed its check, and was not kept", *faults]))
    return report


def convert(
    checkpoint: str | Path,
    output: str | Path,
    to: Target,
    *,
    config_file: Path | None = None,
    use_ema_weights: bool = True,
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    add_generator: str | Path | None = None,
) -> KeyReport:
    """Write `checkpoint` to the new or empty folder `output`, and return the key coverage of the written network."""
    if to not in LAYOUTS or dtype not in ("auto", *DTYPES):
        raise InputError(
            f"cannot write {to} in {dtype}; choose from {', '.join(LAYOUTS)} and auto, {', '.join(DTYPES)}"
        )
    output = Path(output).expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists and is not an empty folder; a conversion never overwrites")
    if os.path.ismount(output) or output == Path.cwd():
        raise InputError(f"{output} is a mount point or the current folder; name a new folder inside it")
    source = collect_source(find_checkpoint(checkpoint, config_file), to == "transformers", use_ema_weights, dtype)
    if add_generator is not None:
        if to == "transformers":
            raise InputError("--add-generator does not go with --to transformers, which holds the reasoner alone")
        source = with_generator(source, find_checkpoint(add_generator))
    if to in ("published", "export") and not source.checkpoint.has_generator:
        raise InputError(
            f"{checkpoint} holds the reasoner alone; convert it to dcp or transformers, or --add-generator"
        )
    if inside := [path for path in source.files.values() if output.is_relative_to(path.resolve())]:
        raise InputError(f"{output} lies inside {inside[0]}, which is to be copied")

    with staged(output) as folder:
        return _check(folder, source, LAYOUTS[to](source, folder))
