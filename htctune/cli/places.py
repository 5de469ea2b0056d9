"""Where the kit's own files are: in the installed package, and in a folder that jobs are submitted from."""

from pathlib import Path

PACKAGE = Path(__file__).parent.parent
# A wheel carries the kit inside the package. In a clone, the package lies inside the kit.
KIT = PACKAGE / "kit" if (PACKAGE / "kit").is_dir() else PACKAGE.parent
# In a user's project, this holds the files that only build the image, and any whose name the project had taken.
ASIDE = Path("htctune/kit")


def kit_file(name: str, folder: Path = Path()) -> Path:
    """Returns the path of the kit's file, which is never that of a user's file by the same name."""
    return folder / ASIDE / name if (folder / ASIDE / name).exists() else folder / name
