"""What the commands' plots share: the optional library, the checks on the file, and the look."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kvflash.cli.failures import CommandError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def check_plot(path: str) -> None:
    """Raises if no plot can be saved there. Call it before the long work."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise CommandError(
            '--plot needs matplotlib; run pip install ".[plot]" in kvflash\'s source'
        ) from None
    file = Path(path)
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise CommandError(f"cannot tell a plot's format from {path}; end it in .png, .svg or .pdf")
    if not file.parent.is_dir():
        raise CommandError(f"cannot write {path}: there is no directory {file.parent}")
    if file.is_dir():
        raise CommandError(f"cannot write {path}: it is a directory")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise CommandError(f"cannot write {path}: {os.strerror(errno.EACCES)}")


@contextlib.contextmanager
def plot(path: str, title: str, panels: int = 1) -> Iterator[list["Axes"]]:
    """Axes side by side, which are saved to `path` at the end. It needs no display."""
    check_plot(path)
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 6 * panels, 4.5), dpi=150, layout="constrained")
    figure.suptitle(title, parse_math=False)
    all_axes = [figure.add_subplot(1, panels, number + 1) for number in range(panels)]
    for axes in all_axes:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    yield all_axes
    figure.savefig(path)
