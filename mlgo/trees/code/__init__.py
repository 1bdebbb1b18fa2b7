"""A model as source code that depends on nothing: a Python module, or a header for C99 and C++."""
