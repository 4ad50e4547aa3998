"""Finds the user's torch from inside an installer's isolated build environment."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from site import getusersitepackages


def find() -> list[str] | None:
    """The package folders of the first environment that has torch.

    Any supported torch gives the same kernels, so it need not be the one that will run them.
    """
    for folders in (_own_folders(), *map(_folders_under, _other_environments())):
        spec = PathFinder.find_spec("torch", folders)
        if spec is not None and spec.origin is not None:
            return folders
    return None


def _own_folders() -> list[str]:
    """pip builds with the target environment's Python, and only hides its packages."""
    folders = [sysconfig.get_path("platlib"), sysconfig.get_path("purelib")]
    venv = Path(sys.prefix, "pyvenv.cfg")
    if not venv.exists() or "include-system-site-packages = true" in venv.read_text():
        base = {"base": sys.base_prefix, "platbase": sys.base_exec_prefix}
        folders += [getusersitepackages(), sysconfig.get_path("platlib", vars=base)]
    return folders


def _other_environments() -> Iterator[Path]:
    """uv builds in an environment of its own, so look where it looks for the target."""
    on_path = [Path(folder).parent for folder in os.get_exec_path()]
    yield from (prefix for prefix in on_path if (prefix / "pyvenv.cfg").exists())
    started_in = Path(os.environ.get("PWD", "."))
    yield from (folder / ".venv" for folder in (started_in, *started_in.parents))
    yield from on_path


def _folders_under(prefix: Path) -> list[str]:
    paths = sysconfig.get_paths("posix_prefix", {"base": str(prefix), "platbase": str(prefix)})
    return [paths["platlib"], paths["purelib"]]
