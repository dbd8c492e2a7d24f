"""Loads the C++ library, which registers its operators and classes with PyTorch."""

from pathlib import Path
from typing import Any

import torch

_LIBRARY = "libseqweave_python.so"
_REBUILD = (
    "rebuild it with `pip install --force-reinstall --no-deps --no-cache-dir <Seqweave's source>`, "
    "or in a checkout by deleting build/ and building again"
)


def _library_folder() -> Path:
    package = Path(__file__).resolve().parent
    for folder in (package, package.parents[1] / "build" / "python"):
        if (folder / _LIBRARY).exists():
            return folder
    raise ImportError(f"Seqweave has no {_LIBRARY}; install the package or build the checkout.")


def _load() -> None:
    folder = _library_folder()
    built_for = (folder / "torch_version.txt").read_text().strip()
    running = str(torch.__version__)
    if built_for not in (running, running.partition("+")[0]):
        raise ImportError(
            f"Seqweave was built for PyTorch {built_for}, but this is {running}: {_REBUILD}."
        )
    try:
        torch.ops.load_library(str(folder / _LIBRARY))
    except OSError as error:
        raise ImportError(
            f"Seqweave's library does not load with this PyTorch and machine: {_REBUILD}."
        ) from error


_load()
ops: Any = torch.ops.seqweave
classes: Any = torch.classes.seqweave
