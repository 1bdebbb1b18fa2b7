"""ACL's benchmark programs as a Bench."""
