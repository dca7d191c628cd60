"""How each primitive is computed. `lowering` expands every other operator into these."""

from torchferry.plugins import import_modules_of

import_modules_of(__name__)
