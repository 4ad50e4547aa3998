"""A MkDocs hook that gathers the site's pages, and writes the API reference from the docstrings.

The pages keep their places in the repository, so that their relative links hold in the site.
"""

import inspect
import os
import re
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tools.public_names import public_objects, signature

LINK = re.compile(r"\]\(([^)\s:#]+)[^)\s]*\)")
EXAMPLE = re.compile(r"^( *)>>>.*(\n *\S.*)*", re.MULTILINE)  # Up to the next blank line.


def on_config(config: Any) -> None:
    root = Path(config.config_file_path).parent
    folder = root / "build/site-pages"
    shutil.rmtree(folder, ignore_errors=True)
    # First in the order of the README's table, which lists the manual's pages.
    listed = re.findall(r"^\| *\[[^]]+\]\(([^)#]+\.md)\)", (root / "README.md").read_text(), re.M)
    found = [*sorted(root.glob("docs/**/*.md")), *root.glob("CHANGELOG.md")]
    pages = dict.fromkeys(["README.md", *listed, *(str(p.relative_to(root)) for p in found)])
    for page in pages:
        _copy_with_links(root, Path(page), folder)
    reference = list(_write_reference(folder))
    config.docs_dir = str(folder)
    config.nav = [*pages, {"API reference": reference}]


def _copy_with_links(root: Path, path: Path, folder: Path) -> None:
    """Skips what is missing, which MkDocs then reports at the link."""
    if ".." in path.parts or not (root / path).is_file() or (folder / path).exists():
        return
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(root / path, folder / path)
    if path.suffix == ".md":
        for link in LINK.findall((root / path).read_text()):
            _copy_with_links(root, Path(os.path.normpath(path.parent / link)), folder)


def _write_reference(folder: Path) -> Iterator[str]:
    """Writes a page per module, and yields their paths."""
    sections: dict[str, list[str]] = {}
    for name, member in public_objects().items():
        module = f"paddle_ops.{name}".rpartition(".")[0]
        sections.setdefault(module, []).extend(_describe(name, member, "##"))
    (folder / "reference").mkdir()
    for module, parts in sorted(sections.items()):
        (folder / f"reference/{module}.md").write_text("\n\n".join([f"# {module}", *parts]))
        yield f"reference/{module}.md"


def _describe(name: str, member: Any, heading: str) -> Iterator[str]:
    yield f"{heading} `{name}`"
    if callable(member):
        call = signature(name, member).replace("(self, ", "(").replace("(self)", "()")
        yield f"```python\n{textwrap.fill(call, 88, subsequent_indent='    ')}\n```"
    text = inspect.cleandoc(member.__doc__ or "")
    yield EXAMPLE.sub(lambda block: f"```pycon\n{textwrap.dedent(block[0])}\n```", text)
    if inspect.isclass(member):
        ours = [base for base in member.__mro__ if base.__module__.startswith("paddle_ops")]
        for attribute in dict.fromkeys(key for base in ours for key in vars(base)):
            value = getattr(member, attribute)
            is_described = inspect.isroutine(value) or isinstance(value, property)
            if attribute[0] != "_" and is_described and (value.__doc__ or attribute == "forward"):
                yield from _describe(f"{name}.{attribute}", value, heading + "#")
