"""Problems, their keys, configs, and the features that trees ask about. Standard library only."""
