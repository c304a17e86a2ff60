"""Packages that only some features need."""

import importlib.util

PACKAGES = {"ai_edge_litert": "ai-edge-litert", "sklearn": "scikit-learn"}  # where pip's name is not the module's


def require(extra: str, *modules: str, subject: str = "this") -> None:
    """The command names the packages themselves, so that it works however Kestrel was installed."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        packages = " ".join(PACKAGES.get(module, module) for module in missing)
        raise ModuleNotFoundError(
            f"{subject} needs Kestrel's {extra!r} extra; install it with `pip install {packages}`", name=missing[0]
        )
