"""Lets threadpoolctl see and limit Kestrel's threads, without importing it before the program does."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kestrel.core import pool


def _add_controller(threadpoolctl: Any) -> None:
    class KestrelController(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "kestrel"
        filename_prefixes = (os.path.basename(pool.__file__).lower(),)
        check_symbols = ("PyInit_pool",)

        def get_num_threads(self) -> int:
            return pool.threads()

        def set_num_threads(self, num_threads: int) -> None:
            pool.set_threads(num_threads)

        def get_version(self) -> str:
            return str(sys.modules["kestrel"].__version__)

    threadpoolctl.register(KestrelController)


class _Loader:
    """Stands in for threadpoolctl's own loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _add_controller(module)


class _AfterImport:
    """An import hook that adds the controller as soon as threadpoolctl has loaded, and changes nothing else."""

    def __init__(self) -> None:
        self.searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "threadpoolctl" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


def register() -> None:
    if "threadpoolctl" in sys.modules:
        _add_controller(sys.modules["threadpoolctl"])
    else:
        sys.meta_path.insert(0, _AfterImport())
