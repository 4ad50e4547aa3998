"""A PEP 517 backend that builds against the torch you already have.

pip's isolated build environment would otherwise download a second torch of several gigabytes.
"""

import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path
from site import getusersitepackages
from typing import Any

from setuptools.build_meta import *  # noqa: F403


def _borrow_installed_torch() -> bool:
    """Puts the target environment's packages behind the build's own, if torch is among them."""
    folders = [sysconfig.get_path("platlib"), sysconfig.get_path("purelib")]
    venv = Path(sys.prefix, "pyvenv.cfg")
    if not venv.exists() or "include-system-site-packages = true" in venv.read_text():
        base = {"base": sys.base_prefix, "platbase": sys.base_exec_prefix}
        folders += [getusersitepackages(), sysconfig.get_path("platlib", vars=base)]
    if PathFinder.find_spec("torch", folders) is None:
        return False
    sys.path.extend(folders)
    return True


_HAS_TORCH = _borrow_installed_torch()


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if _HAS_TORCH else ["torch>=2.11"]


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel
