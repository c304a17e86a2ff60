"""Packages that only some importers need."""

import importlib.util


def require(extra: str, *modules: str) -> None:
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise ModuleNotFoundError(
            f"this needs Kestrel's {extra!r} extra; install it with `pip install {' '.join(missing)}`", name=missing[0]
        )
