"""A PEP 517 backend that builds against the torch you already have.

An isolated build environment would otherwise download a second torch of several gigabytes.
"""

import sys
from typing import Any

import installed_torch
from setuptools.build_meta import *  # noqa: F403

_FOLDERS = installed_torch.find()
sys.path.extend(_FOLDERS or [])  # Behind the build's own packages.


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [] if _FOLDERS else ["torch>=2.11"]


get_requires_for_build_editable = get_requires_for_build_wheel
get_requires_for_build_sdist = get_requires_for_build_wheel
