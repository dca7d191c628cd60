"""Operators written in terms of older ones, one file per family."""

from torchferry.plugins import import_modules_of

import_modules_of(__name__)
