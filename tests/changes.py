"""Makes the changes that docs/changing.md shows, exactly as it prints them."""

import re

from tests.harness import KIT

PAGE = (KIT / "docs/changing.md").read_text()
LOSS, METRIC, NEW_TASK = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
TASK_CLASSES, OWN_SETTINGS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def changed(code, *diffs):
    for hunk in "@@\n".join(diffs).split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if not line.startswith("+"))
        assert code.count(before) == 1, before
        code = code.replace(before, "".join(line[1:] for line in lines if not line.startswith("-")))
    return code
