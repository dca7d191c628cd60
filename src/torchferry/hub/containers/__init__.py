"""How other libraries' objects come apart into tensors.

Each module is named after a library, has a `branch_of`, and is imported when an object of that library is met.
"""
