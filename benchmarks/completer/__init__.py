"""The recipe of the bundled network, and its scores."""
