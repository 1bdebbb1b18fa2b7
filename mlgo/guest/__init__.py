"""Code that runs inside a user's Triton program, whose Python may lack mlgo. It imports none of the rest.

`picks` is the fixed part of every picks.py. The others are copied beside the program while it is tuned.
"""
