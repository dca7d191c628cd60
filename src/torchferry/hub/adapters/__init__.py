"""How other libraries' objects come apart into tensors, and what their own operators mean.

Each module is named after a library, has a `branch_of`, and is imported when an object or operator of it is met.
"""
