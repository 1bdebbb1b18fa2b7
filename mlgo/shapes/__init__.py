"""From a user's network to its GEMMs. Readers yield layers, and one set of rules lowers them to problems."""
