"""Problems, configs and the features that trees ask about. Standard library only."""
