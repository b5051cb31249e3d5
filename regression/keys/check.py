"""Compares a model's keys with a checkpoint's, in both directions."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..checkpoint import CheckpointError, Contents, Entry, read_contents
from ..digest import digest, dtype_name, is_tensor
from . import live
from .advice import advise
from .report import Allowance, KeyReport, Rule
from .values import Location, object_digest, read_digests, stored_digest

Source = Location | Contents


def _read_entries(source: Source, report: KeyReport) -> dict[str, Entry]:
    """Return the entries of a checkpoint, and add its damaged files and incomplete tensors to the report."""
    contents = source if isinstance(source, Contents) else read_contents(source)
    report.files = list(dict.fromkeys(report.files + contents.faults))
    report.gaps |= {key: str(entry) for key, entry in contents.entries.items() if not entry.is_tiled()}
    return contents.entries


def _entry(value: Any) -> Entry:
    if isinstance(value, Entry):
        return value
    return Entry(tuple(value.shape), dtype_name(value.dtype)) if is_tensor(value) else Entry((), "object")


def _key_renamer(prefix: str, rename: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that maps a key of the model to the checkpoint's name for it."""

    def name(key: str) -> str:
        key = prefix + key
        for pattern, replacement in rename.items():
            try:
                key = re.sub(pattern, replacement, key)
            except (re.error, IndexError) as error:
                raise ValueError(f"the rename {pattern!r} is a bad regular expression: {error}") from None
        return key

    return name


def _add_difference(report: KeyReport, kind: Allowance, key: str, found: str) -> None:
    """File a difference under each rule that excuses it or, if none does, as a fault of this `kind`."""
    excuses = [rule for rule in report.excused if rule.allows == kind and re.fullmatch(rule.pattern, key)]
    for rule in excuses:
        report.excused[rule].append(key)
    if not excuses:
        getattr(report, kind)[key] = found


def _own_digest(key: str, value: Any) -> str:
    """Return the digest of the model's value for `key`, to compare with that of the stored value."""
    if isinstance(value, Entry):
        return stored_digest(value)
    if not is_tensor(value):
        return object_digest(value)
    if value.is_meta:
        raise ValueError(f"{key} is on the meta device and has no values to compare; load it, or pass `digests`")
    return digest(value.full_tensor() if hasattr(value, "full_tensor") else value)


def _verify_values(
    report: KeyReport, state: dict[str, Any], stored: dict[str, Entry], values: bool, digests: dict[str, str] | None
) -> None:
    """Check the values of the stored entries that the model needs, and of all others listed in `digests`."""
    # Older digest files have no digests for entries that are not tensors.
    undigested = {key for key, entry in stored.items() if entry.dtype == "object" and key not in (digests or {})}
    needed = {key: value for key, value in state.items() if key in stored and (values or key not in undigested)}
    report.unverified = [key for key in state if key in stored and key not in needed]
    actual: dict[str, str] = {}

    def fault(key: str) -> str | None:
        actual[key] = stored_digest(stored[key])
        if digests is not None and key not in undigested and digests.get(key) != actual[key]:
            return f"expected {digests[key]}, stored {actual[key]}" if key in digests else "no digest is on record"
        if values and key in needed and (own := _own_digest(key, needed[key])) != actual[key]:
            cast = ", in another dtype" if _entry(needed[key]).dtype != stored[key].dtype else ""
            return f"expected {own}, stored {actual[key]}{cast}"
        return None

    for key in needed | (digests or {}):
        try:
            found = fault(key) if key in stored else "it has a digest, but is not stored"
        except (CheckpointError, OSError) as error:
            found = str(error)
        if found:
            report.values[key] = found
    for keys in live.ties(state):
        read = [key for key in keys if key in actual]
        by_digest = {actual[key]: key for key in read}
        for key in read:
            if twin := next((other for md5, other in by_digest.items() if md5 != actual[key]), None):
                report.values.setdefault(key, f"tied to {twin} in the model, so one would overwrite the other")
    report.verified = len(actual.keys() - report.values.keys())


def check_keys(
    model: Any,
    checkpoint: Source,
    *,
    rules: Iterable[Rule] = (),
    prefix: str = "",
    rename: Mapping[str, str] | None = None,
    values: bool = False,
    digests: Location | Mapping[str, str] | None = None,
) -> KeyReport:
    """Compare a module, a state dict or another checkpoint with `checkpoint`.

    `prefix` is put before each of the model's keys, and each of `rename` (regular expression -> replacement) is then
    applied in turn. Rules match keys as the checkpoint would name them. No tensor is read, unless its values are to be
    compared with the model's own (`values`) or with those that `save_digests` wrote (`digests`).
    """
    report = KeyReport(excused={rule: [] for rule in rules})
    stored_name = _key_renamer(prefix, rename or {})
    stored = _read_entries(checkpoint, report)
    is_live = not isinstance(model, str | os.PathLike | Contents)
    own = live.state_of(model) if is_live else _read_entries(model, report)
    state: dict[str, Any] = {}
    for key, value in live.flatten(own):
        if (named := stored_name(key)) in state:
            raise ValueError(f"{key} and another key would both be named {named}")
        state[named] = value
    wanted = {key: _entry(value) for key, value in state.items()}
    report.keys = {*wanted, *stored}

    for key, entry in wanted.items():
        if (found := stored.get(key)) is None:
            _add_difference(report, "missing", key, str(entry))
            continue
        if found.shape != entry.shape:
            report.shape[key] = f"expected {list(entry.shape)}, stored {list(found.shape)}"
        if found.dtype != entry.dtype:
            difference = f"expected {entry.dtype}, stored {found.dtype}"
            if "object" in (entry.dtype, found.dtype):  # No rule can excuse a tensor against a pickled object.
                report.dtype[key] = difference
            else:
                _add_difference(report, "dtype", key, difference)
        if key not in report.shape and key not in report.dtype and key not in report.gaps:
            report.matched += 1
    for key, entry in stored.items():
        if key not in wanted:
            _add_difference(report, "unexpected", key, str(entry))

    for item in live.outside_state(model):
        if item.tensor.is_meta:
            why = live.describe(item, "on the meta device and outside the state dict")
            _add_difference(report, "unfilled", stored_name(item.name), why)
        elif item.kind != "attribute":
            report.outside.append(stored_name(item.name))
    if report.missing:
        for keys in live.ties(state):
            if twin := next((key for key in keys if key in stored), None):
                report.tied |= {key: twin for key in keys if key in report.missing}
        report.missing = {key: found for key, found in report.missing.items() if key not in report.tied}
        advise(report, wanted, stored, None if rename else prefix, is_live)
    if values or digests is not None:
        _verify_values(report, state, stored, values, None if digests is None else read_digests(digests))
    return report
