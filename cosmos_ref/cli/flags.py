"""Command-line flags made from the fields of a pydantic model, so that each is declared once."""

import argparse
from collections.abc import Collection, Iterable
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

# Upstream's flags for features that are not implemented. OTHER_SWITCHES are accepted only when off, IGNORED_SWITCHES
# either way, and OTHER_VALUES only with the value given here, which asks for no such feature.
OTHER_SWITCHES = ("use_separate_pipeline_vision_decode_gpu",)
IGNORED_SWITCHES = ("compile_dynamic",)
OTHER_VALUES = {
    "sampler": "unipc",
    "compiled_region": "all",
    "quantization_method": "none",
    "device_memory_utilization": "0.75",
    **dict.fromkeys(("quantization_include_regex", "quantization_exclude_regex", "model_size", "experiment"), ""),
    **dict.fromkeys(("credential_path", "checkpoint_cache_dir"), ""),
}


def flag(name: str) -> str:
    """Return the command-line spelling of a field's name."""
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, title: str, model: type[BaseModel], names: Iterable[str]) -> Any:
    """Add a group of flags for the fields `names` of `model`, and return the group.

    Flags that are not given stay out of the namespace. Values stay strings, for the model to validate.
    """
    group = parser.add_argument_group(title)
    for name in names:
        field = model.model_fields[name]
        options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
        shown = "" if field.is_required() or field.default in (None, "", ()) else f"(default: {field.default})"
        text = f"{field.description or ''} {shown}".strip().replace("%", "%%")
        if field.annotation is bool:
            group.add_argument(flag(name), nargs="?", const=True, metavar="BOOL", help=text, **options)
            group.add_argument(flag(f"no_{name}"), action="store_false", **options)
            continue
        if any(get_origin(kind) is tuple for kind in (field.annotation, *get_args(field.annotation))):
            options["nargs"] = "+"
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        aliases = ["-n"] if name == "num_outputs" else []
        group.add_argument(*aliases, flag(name), metavar="|".join(choices) or "VALUE", help=text, **options)
    return group


def add_other_flags(parser: argparse.ArgumentParser) -> None:
    """Add upstream's flags for features that are not implemented, hidden from --help."""
    for name in (*OTHER_SWITCHES, *IGNORED_SWITCHES):
        parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, default=False, help=argparse.SUPPRESS)
    for name, value in OTHER_VALUES.items():
        parser.add_argument(flag(name), default=value, help=argparse.SUPPRESS)


def unsupported_flags(options: argparse.Namespace) -> list[str]:
    """Return the flags in `options` that ask for a feature that is not implemented."""
    switches = [flag(name) for name in OTHER_SWITCHES if getattr(options, name)]
    values = [
        f"{flag(name)} {getattr(options, name)}"
        for name, accepted in OTHER_VALUES.items()
        if getattr(options, name).lower() != accepted
    ]
    return switches + values


def given(options: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """Return the values of those flags among `names` that were given on the command line."""
    return {name: value for name, value in vars(options).items() if name in names}
