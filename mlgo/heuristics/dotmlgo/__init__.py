"""DotMLGO, the text format that ACL reads."""
