"""Refuses a run that would replace one of its own inputs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import InputError
from ..samples.download import local_path
from ..samples.schema import MEDIA_FIELDS, Sample
from .folder import PREVIOUS, PRODUCTS, RECORD


def check_inputs_survive(samples: Sequence[Sample], output_dir: Path, folders: Iterable[Path]) -> None:
    """Raise `InputError` if writing these `folders` of `output_dir` would replace or delete a sample's input file."""
    written = {(output_dir / folder).resolve() for folder in folders}
    downloads = {
        local_path(field, media, (output_dir / sample.name / "inputs").resolve())
        for sample in samples
        for field, media in sample.media.items()
        if "://" in media
    }

    def is_replaced(path: Path) -> bool:
        is_product = path.name.lower() in (*PRODUCTS, RECORD) and path.parent in written
        is_earlier_result = any(above.name == PREVIOUS and above.parent in written for above in path.parents)
        return is_product or is_earlier_result or path in downloads

    for sample in samples:
        for field in (*MEDIA_FIELDS, "prompt_path"):
            if (given := getattr(sample, field)) and "://" not in str(given):
                path = Path(given)
                if is_replaced(path.resolve()) or is_replaced(path.parent.resolve() / path.name):
                    raise InputError(
                        f"{sample.name}: {field} is {given}, which this run would replace; "
                        "choose another output folder or sample name, or give a copy of the file"
                    )
