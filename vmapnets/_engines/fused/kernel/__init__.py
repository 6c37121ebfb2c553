"""Everything that Numba compiles. `loop.run` is the entry point.

Python discards a module's top-level code once it has run. The loader here keeps that code for
`fingerprint.py`, which cannot read it from the files, since they may have changed by then.
"""

import sys
from importlib.machinery import SOURCE_SUFFIXES, FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

IMPORTED_CODE: dict[str, CodeType | None] = {}  # by the name of the module


class _KeepingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        IMPORTED_CODE[fullname] = super().get_code(fullname)
        return IMPORTED_CODE[fullname]


if Path(__file__).with_suffix(".py").is_file():  # false in a zip file or a frozen application
    _finder = FileFinder(__path__[0], (_KeepingLoader, SOURCE_SUFFIXES))
    sys.path_importer_cache[__path__[0]] = _finder
