"""Reads recipes and sweep files."""

from pathlib import Path
from typing import Any

import yaml

from htctune.errors import UserError

MAX_BYTES = 100_000
MAX_NESTING = 5


class _TextLoader(yaml.BaseLoader):
    """Leaves values as typed. YAML's own guesses make text of `1e-5` and a boolean of `no`."""

    nesting = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise self._refusal("aliases (*name) are not supported; write the value out")
        if self.nesting > MAX_NESTING:
            raise self._refusal(f"values are nested more than {MAX_NESTING} deep")
        self.nesting += 1
        node = super().compose_node(parent, index)
        self.nesting -= 1
        return node

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null")
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)

    def _refusal(self, problem: str) -> yaml.YAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=self.peek_event().start_mark)


def read_yaml(path: Path) -> dict[str, Any]:
    """Returns the file's `name: value` pairs, with every value as text, a list or a mapping."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Is it really a recipe?")
        text = path.read_text(encoding="utf-8-sig")
        content = yaml.load(text, _TextLoader) or {}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (UnicodeError, yaml.reader.ReaderError):
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        has_tab = "\t" in text.split("\n")[line]
        problem = "YAML does not allow a tab here; use spaces" if has_tab else error.problem
        raise UserError(f"{path}, line {line + 1}: {problem}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold lines of the form `name: value`, with a space after the colon.")
    return {str(name): value for name, value in content.items()}
