"""Adds the pages that are not in `docs/`, such as the README and the API reference."""

import re
import sys
from pathlib import Path, PurePosixPath
from posixpath import normpath, relpath
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))  # MkDocs loads this file by its path

from tools import public_api, reference  # noqa: E402

_EXAMPLES = sorted(x for end in ("py", "xml", "csv") for x in ROOT.glob(f"examples/*.{end}"))
# Where files of the repository go in the site.
_PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "benchmarks/problems/README.md": "problems.md",
    "isocline/solvers/tableaux/README.md": "tableaux.md",
}
_PLACES = {
    **_PAGES,
    "examples": "examples.md",
    **{f"examples/{x.name}": f"examples.md#{x.stem}{x.suffix[1:]}" for x in _EXAMPLES},
}
_LINK = re.compile(r"\]\((?!\w+://|#)([^)#\s]+)(#[^)]*)?\)")


def on_files(files: Files, config: Any) -> Files:
    pages = {page: (ROOT / source).read_text("utf-8") for source, page in _PAGES.items()}
    pages["examples.md"] = "# Examples\n\n" + "\n".join(
        f"## `{path.name}`\n\n```{path.suffix[1:]}\n{path.read_text('utf-8')}```\n"
        for path in _EXAMPLES
    )
    for module in public_api.MODULES:
        pages[f"api/{module.__name__}.md"] = reference.page(module)
    for page, content in pages.items():
        files.append(File.generated(config, page, content=content))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Links are written to work in the repository. This points them into the site."""
    uri = page.file.src_uri
    if uri == "examples.md" or uri.startswith("api/"):
        return markdown
    source = {own: source for source, own in _PAGES.items()}.get(uri, f"docs/{uri}")

    def moved(match: re.Match) -> str:
        target = normpath(PurePosixPath(source).parent / match[1])
        return f"]({_PLACES.get(target) or relpath(target, 'docs')}{match[2] or ''})"

    return _LINK.sub(moved, markdown)
