"""Finds what only a live model can show: which keys are tied, and which tensors a load leaves unfilled."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..digest import dtype_name, is_module, is_tensor

if TYPE_CHECKING:
    from torch import nn

    from .._internal.live_tensors import NamedTensor


def state_of(model: Any) -> Mapping[Any, Any]:
    """Return the state dict of a module or a mapping.

    As in DCP, a module or an optimizer at the top level of a mapping is replaced by its own state dict.
    """
    if not isinstance(model, Mapping):
        return model.state_dict()
    return {name: value.state_dict() if _is_stateful(value) else value for name, value in model.items()}


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def flatten(state: Mapping[Any, Any] | list[Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested containers with its dotted key, flattening them as DCP does."""
    for name, value in state.items() if isinstance(state, Mapping) else enumerate(state):
        if isinstance(value, Mapping) or (isinstance(value, list) and _holds_structure(value)):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _holds_structure(items: list[Any]) -> bool:
    """Return whether a list holds a tensor or a mapping at any depth. DCP stores other lists as one object."""
    return any(is_tensor(x) or isinstance(x, Mapping) or (isinstance(x, list) and _holds_structure(x)) for x in items)


def ties(state: Mapping[str, Any]) -> list[list[str]]:
    """Return the groups of tied keys, whose tensors view the same elements of the same storage."""
    if not (tensors := {key: value for key, value in state.items() if is_tensor(value)}):
        return []
    from .._internal.live_tensors import spans

    places = defaultdict(list)
    for key, value in tensors.items():
        if (place := tuple(spans(value))) and not (value.is_sparse_csr or value.is_sparse):
            places[place, value.shape, value.stride(), value.dtype].append(key)
    return [keys for keys in places.values() if len(keys) > 1]


def _needing_values(module: "nn.Module", prefix: str = "") -> Iterator["NamedTensor"]:
    """Yield the module's tensors that must be given values, which excludes empty and recomputed ones."""
    from .._internal.live_tensors import named_tensors, spans

    for item in named_tensors(module, prefix):
        # weight_norm, spectral_norm and pruning compute an attribute afresh for each call.
        leaf = item.name.rpartition(".")[2]
        derived = item.kind == "attribute" and any(hasattr(item.owner, leaf + end) for end in ("_g", "_orig"))
        if not derived and any(spans(item.tensor)):
            yield item


def outside_state(model: Any) -> Iterator["NamedTensor"]:
    """Yield the tensors that `state_of` leaves out.

    These are non-persistent buffers, plain tensor attributes, and the tensors of a module that is kept in a plain list.
    """
    parts = {f"{name}.": value for name, value in model.items()} if isinstance(model, Mapping) else {"": model}
    modules = {prefix: part for prefix, part in parts.items() if is_module(part)}
    registered = {id(member) for module in modules.values() for member in module.modules()}
    parameters = {id(parameter) for module in modules.values() for parameter in module.parameters()}
    for prefix, module in modules.items():
        from .._internal.torch_compat import is_persistent  # Only a live module needs torch.

        for item in _needing_values(module, prefix):
            leaf, owner = item.name.rpartition(".")[2], item.owner
            is_saved = item.kind == "buffer" and id(owner) in registered and is_persistent(owner, leaf)
            if not is_saved and id(item.tensor) not in parameters:
                yield item


def describe(item: "NamedTensor", why: str) -> str:
    return f"{item.kind} {dtype_name(item.tensor.dtype)} {list(item.tensor.shape)}, {why}"


def find_unfilled(load: Callable[[], "nn.Module"]) -> dict[str, str]:
    """Call `load`, which builds and fills a model, and return a description of each tensor that it left unwritten.

    New memory is filled with a marker while `load` runs. This finds what `check_keys` cannot: after `to_empty`, an
    unfilled buffer holds whatever the memory held before.
    """
    import torch

    from .._internal.live_tensors import dense_parts
    from .unfilled import is_marked, marking

    with marking():
        module = load()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"`load` must return the module that it filled, not {type(module).__name__}")
    found = {}
    for item in _needing_values(module):
        if item.tensor.is_meta:
            found[item.name] = describe(item, "still on the meta device")
        elif any(map(is_marked, dense_parts(item.tensor))):
            found[item.name] = describe(item, "allocated but never written")
    return found
