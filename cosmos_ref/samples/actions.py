"""Embodiment domains, view points and action files."""

from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import FailFast, FiniteFloat, TypeAdapter, ValidationError

from ..errors import InputError, explain
from ..io import MAX_JSON_CHARACTERS, read_text


class Domain(NamedTuple):
    """An embodiment (a kind of robot, vehicle or camera), with its index in the action heads."""

    id: int
    width: int | None
    """The number of values in one step. If None, the action file decides, so only forward dynamics can run."""


DOMAINS = {
    name: Domain(number, width)
    for names, number, width in (
        ("av", 1, 9),
        ("camera_pose", 2, 9),
        ("hand_pose", 3, None),
        ("pusht", 4, 2),
        ("libero", 5, None),
        ("umi", 6, 10),
        ("bridge_orig_lerobot", 7, 10),
        ("droid_lerobot robomind-franka", 8, 10),
        ("embodiment_b", 9, 30),
        ("robomind-franka-dual", 12, 20),
        ("robomind-ur", 13, 10),
        ("agibotworld embodiment_c_gripper embodiment_c_gripper_ext", 15, 29),
        ("xdof_yam molmoact2_yam abc_yam", 16, 20),
        ("robotwin", 17, 14),
        ("fractal", 20, 10),
        ("drawanything", 21, 3),
        ("behavior1k_lerobot", 22, 23),
        ("maniparena", 23, 20),
    )
    for name in names.split()
}
FRAMINGS = {  # The model was trained on these exact sentences.
    "ego_view": "This video is captured from a first-person perspective looking at the scene.",
    "third_person_view": (
        "This video is captured from a third-person perspective looking towards the agent from the front."
    ),
    "wrist_view": "This video is captured from a wrist-mounted camera.",
    "concat_view": "This video contains concatenated views from multiple camera perspectives.",
    "top_down_2d_view": "This video is captured from a top-down view of a flat 2D scene.",
    "video_game_view": "This video is captured from an in-game camera perspective in a virtual environment.",
}
_STEPS = TypeAdapter(Annotated[list[Annotated[list[FiniteFloat], FailFast()]], FailFast()])


def read_actions(path: Path, steps: int, width: int | None) -> list[list[float]]:
    """Read a JSON array of exactly `steps` rows of `width` numbers. With no `width`, the first row sets it."""
    try:
        rows = _STEPS.validate_json(read_text(path, MAX_JSON_CHARACTERS), strict=True)
    except ValidationError as error:
        raise InputError(f"{path} is not an array of steps, each an array of numbers: {explain(error):.200}") from None
    if len(rows) != steps:
        raise InputError(f"{path} holds {len(rows)} steps, but action_chunk_size is {steps}")
    width = width or len(rows[0]) or 1
    if wrong := [index for index, row in enumerate(rows) if len(row) != width]:
        raise InputError(f"{path}: step {wrong[0]} has {len(rows[wrong[0]])} values, but the action width is {width}")
    return rows
