"""Encoders, one file for each family. A file here is imported, and registers its own family."""

from importlib import import_module
from pkgutil import iter_modules

for module in iter_modules(__path__):
    import_module(f"{__name__}.{module.name}")
