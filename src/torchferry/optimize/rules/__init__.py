"""Rewrite rules, one file per family. Each is exact at NaN, infinity and empty axes."""

from torchferry.plugins import import_modules_of

import_modules_of(__name__)
