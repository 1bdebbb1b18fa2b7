"""A model as source code that depends on nothing: Python, or a header for C and C++."""
