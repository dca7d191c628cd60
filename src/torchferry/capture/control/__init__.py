"""Python control flow as If and Loop.

A first run names the statements that used a dynamic size or value. Only their functions are
rewritten (`rewriting`), to call `Control`, and the model runs again. A branch runs its statement
once per side from the same state (`branches`), a loop runs its body on symbolic state (`loops`),
and `joining` turns what differs between runs into graph values.
"""
