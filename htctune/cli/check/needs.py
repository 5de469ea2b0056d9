"""Checks that the job will have the packages that its script imports, and the files that its flags name."""

import ast
import difflib
import importlib.metadata
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

from htctune.cli.check.findings import Findings
from htctune.cli.submit import packages
from htctune.cli.submit.request import Request
from htctune.errors import UserError
from htctune.job.named_files import absent_paths, can_travel, declared_flags
from htctune.job.user_modules import helpers_of, modules_of, syntax_nodes
from htctune.job.wheels import canonical

# The packages whose module has another name, as far as the access point may lack them.
PACKAGE_OF = {"PIL": "pillow", "cv2": "opencv-python-headless", "bs4": "beautifulsoup4", "absl": "absl-py"}
PACKAGE_OF |= {"grpc": "grpcio", "skimage": "scikit-image", "Bio": "biopython", "pkg_resources": "setuptools"}
OF_ANY_MACHINE = ("bin", "dev", "etc", "opt", "proc", "usr")  # folders that the image has its own of


def check_needs(requests: list[Request], findings: Findings, on_a_pool: bool) -> None:
    if not requests[0].script.is_file() or requests[0].is_set("selftest"):
        return
    with findings.about("packages"):
        _check_packages(requests[0], findings, on_a_pool)
    for request in (request for request in requests if on_a_pool and not request.takes_a_recipe):
        _check_files(request, findings)


def _check_packages(request: Request, findings: Findings, on_a_pool: bool) -> None:
    wheels = packages.wheels_for(request, is_local=not on_a_pool)
    if wheels:
        sent = dict.fromkeys(" ".join(wheel.name.split("-")[:2]) for wheel in wheels)
        findings.add("packages", f"These travel with the job: {', '.join(sent)}.")
    own = [*helpers_of(request.script), *map(Path, request.inputs)]
    known = {"htctune", *sys.stdlib_module_names, *(path.stem for path in own), *_modules_in(wheels)}
    imports = list(_imports(request.script, own))
    if request.maps and any(word.endswith("parquet") for word in request.script_flags):
        imports.append(("pyarrow", "For Parquet, job.map", True))
    if not (wanted := [found for found in imports if found[0] not in known]):
        return
    slot = packages.slot_of(request, is_local=not on_a_pool)
    if not slot.is_known or request.macros.get("sends_packages") == "false":
        modules = ", ".join(dict.fromkeys(module for module, *_ in wanted))
        findings.add("packages", f"The image has to have these modules: {modules}.", "not checked")
        return
    providers = slot.providers or importlib.metadata.packages_distributions()
    for module, place, is_certain in wanted:
        names = [*providers.get(module, []), PACKAGE_OF.get(module, module)]
        if not slot.packages.keys() & set(map(canonical, names)):
            text = f"{place} imports {module}, which the job would lack. Add {names[0]} to {packages.EXTRA}."
            findings.add("packages", text, "problem" if is_certain else "warning")


def _modules_in(wheels: list[Path]) -> Iterator[str]:
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            yield from (name.partition("/")[0].partition(".")[0] for name in archive.namelist())


def _imports(script: Path, own: list[Path]) -> Iterator[tuple[str, str, bool]]:
    """Follows the imports from the script on. Yields each module with its place, and whether it is sure to run."""
    files = {script: True}
    for file in (queue := [script]):  # which grows on the way
        for node, is_on_top in _statements(file):
            for module in modules_of(node):
                for found in _own_files(module, file, own):
                    queue += [found] * (found not in files)
                    files[found] = files.get(found, False) or (is_on_top and files[file])
                if not module.startswith("."):
                    yield module.partition(".")[0], f"{file}, line {node.lineno},", is_on_top and files[file]


def _statements(file: Path) -> Iterator[tuple[ast.stmt, bool]]:
    """Yields each statement, and whether it is at the top level, but none under `try` or `if TYPE_CHECKING`."""
    nodes = syntax_nodes(file)
    guards = [
        n for n in nodes if isinstance(n, ast.Try) or (isinstance(n, ast.If) and "TYPE_CH" in ast.unparse(n.test))
    ]
    optional = {id(inner) for guard in guards for inner in ast.walk(guard)}
    on_top = set(map(id, nodes[0].body)) if nodes and isinstance(nodes[0], ast.Module) else set()
    return ((node, id(node) in on_top) for node in nodes if isinstance(node, ast.stmt) and id(node) not in optional)


def _own_files(module: str, importer: Path, own: list[Path]) -> Iterator[Path]:
    """Yields the user's files that importing the module runs."""
    parts, level = module.lstrip(".").split("."), len(module) - len(module.lstrip("."))
    for folder in importer.parents[level - 1 : level] if level else [p.parent for p in own if p.stem == parts[0]]:
        for path in (folder.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)):
            yield from filter(Path.is_file, [path / "__init__.py", path.with_name(f"{path.name}.py")])


def _check_files(request: Request, findings: Findings) -> None:
    if request.named_inputs:
        findings.add("inputs", f"These travel with the job too: {', '.join(request.named_inputs)}.")
    declared = declared_flags(request.script)
    for flag in (word.partition("=")[0] for word in request.script_flags if word.startswith("--")):
        if flag not in declared and (nearest := difflib.get_close_matches(flag, declared, 1, 0.85)):
            findings.add("script", f"{request.script} declares no flag {flag}. Did you mean {nearest[0]}?", "warning")
    for name in absent_paths(request.script_flags):
        findings.add("inputs", f"There is no file {name}. If the script is to read it, check the path.", "warning")
    for path in (path for path in request.named_paths if not can_travel(path)):
        is_shared = "python" in request.macros or (request.staging and path.is_relative_to(request.staging))
        with findings.about("inputs"):
            if not (path.is_absolute() and (is_shared or path.parts[1] in OF_ANY_MACHINE or path == Path("/tmp"))):
                raise UserError(
                    f"{path} would not reach the job. It has to lie in this folder, and be named by a relative path "
                    "without commas."
                )
