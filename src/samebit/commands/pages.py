"""Renders the commands' HTML pages, which have no scripts and no external resources."""

from importlib.resources import files

import jinja2


def render_page(package: str, **values: object) -> str:
    """Fills in a package's `page.html`. Every value is shown as text."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    style = (files(__package__) / "page.css").read_text("utf-8")
    template = environment.from_string((files(package) / "page.html").read_text("utf-8"))
    return template.render(style=style, **values)


def visible(text: str) -> str:
    """Escapes the characters that could hide or reorder text, or control a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
