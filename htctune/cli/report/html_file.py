"""Fills in one of this folder's templates, and writes the page where the user wants it."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jinja2

from htctune.errors import UserError
from htctune.storage.replacing import Replacer


def render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    return templates.get_template(template).render(**values)


def write_page(path: Path, page: str) -> None:
    try:
        Path("results").mkdir(exist_ok=True)
        is_a_file = path.is_file() or (path.parent.is_dir() and not path.exists())  # and not /dev/null, say
        with Replacer(Path("results")).writing(path.resolve()) if is_a_file else nullcontext(path) as draft:
            draft.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give --html another path.") from None
