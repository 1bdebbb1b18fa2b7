"""Our agent as a Bench: a program that stays running on the device, and times ACL through its API."""
