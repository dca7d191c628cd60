"""The parts of a size, which a chain of layers can nest more deeply than Python recurses."""

from __future__ import annotations

from collections.abc import Container

from torchferry.graph.polynomial import Atom, Call, Expr


def nested_atoms(size: Expr, known: Container[Atom] = ()) -> list[Atom]:
    """Each atom once, inner ones first. Those that are `known` are left out, with what they hold."""
    found: set[Atom] = set()
    pending = list(size.atoms())
    while pending:
        atom = pending.pop()
        if atom not in found and atom not in known:
            found.add(atom)
            for argument in atom.args if isinstance(atom, Call) else ():
                pending += argument.atoms() if isinstance(argument, Expr) else ()
    return sorted(found, key=lambda atom: atom.serial)
