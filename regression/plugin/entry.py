"""What pytest loads as the plugin. The wheel installs a copy of this file as the module `_regression_pytest_entry`.

Many projects have a package of their own called `regression`, often `tests/regression/`. If loading the plugin took
that name, they could not import theirs. So this module loads our package and then gives the name back. Our modules
return to `sys.modules` only when `import regression` would have found them anyway.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_NAME = "regression"


def _is_ours(spec: ModuleSpec | None) -> bool:
    return bool(spec and spec.origin and Path(spec.origin).with_name("portable").joinpath("rules.py").exists())


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == _NAME}


class _Restorer:
    """An import hook. It answers `import regression` with the modules that are already loaded, if that means ours."""

    def __init__(self, modules: dict[str, ModuleType]) -> None:
        self._modules, self._spec = modules, modules[_NAME].__spec__

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != _NAME or self._spec is None:
            return None
        found = PathFinder.find_spec(name)
        if found and found.origin != self._spec.origin:
            return None
        spec = ModuleSpec(name, self, origin=self._spec.origin, is_package=True)  # type: ignore[arg-type]
        spec.submodule_search_locations, spec.has_location = self._spec.submodule_search_locations, True
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._modules[_NAME]

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec
        sys.modules.update(self._modules)


def _load_plugin() -> ModuleType:
    if _is_ours(getattr(sys.modules.get(_NAME), "__spec__", None)):
        return import_module(f"{_NAME}.plugin")
    theirs = _take_modules()
    try:
        specs = (PathFinder.find_spec(_NAME, [entry]) for entry in sys.path)
        if (spec := next(filter(_is_ours, specs), None)) and spec.loader:
            sys.modules[_NAME] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[_NAME])
        plugin = import_module(f"{_NAME}.plugin")
        sys.meta_path.insert(0, _Restorer(_take_modules()))
        return plugin
    finally:
        sys.modules.update(theirs)


globals().update(
    {name: value for name, value in vars(_load_plugin()).items() if name.startswith("pytest_") or name == "golden"}
)
