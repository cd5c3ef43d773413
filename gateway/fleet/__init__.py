"""Models, the workers that hold them, and the socket between."""
