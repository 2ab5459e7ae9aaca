"""MkDocs hooks: add the generated pages, and render equations so that the site needs no network."""

import base64
import html
import io
import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import math_to_image
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from reference import format_command_reference, format_key_reference, format_python_reference

ROOT = Path(__file__).parents[2]
EQUATION_FONT = FontProperties(size=14, math_fontfamily="cm")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {
        "index.md": _read_root_page("README.md"),
        "changelog.md": _read_root_page("CHANGELOG.md"),
        "reference/keys.md": format_key_reference(),
        "reference/commands.md": format_command_reference(),
        "reference/python.md": format_python_reference(),
    }
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Adapt a page that is written for GitHub, which renders `math` blocks itself."""
    markdown = markdown.replace("](../README.md", "](index.md")
    return re.sub(r"(?ms)^```math\n(.*?)^```", lambda match: _render_equation(match[1]), markdown)


def _read_root_page(name: str) -> str:
    """Return a page of the repository's root, with its links relative to docs/."""
    text = (ROOT / name).read_text(encoding="utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def _render_equation(source: str) -> str:
    """Return an HTML image of the TeX `source`. TeX that matplotlib cannot parse fails the build."""
    source = " ".join(source.split())
    svg = io.BytesIO()
    with rc_context({"savefig.transparent": True}):
        display_source = source.replace(r"\frac", r"\dfrac")
        math_to_image(f"${display_source}$", svg, prop=EQUATION_FONT, format="svg")
    uri = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return f'<p class="equation"><img src="{uri}" alt="{html.escape(source)}"></p>'
