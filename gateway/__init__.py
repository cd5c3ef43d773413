"""The HTTP front: text, routing and supervision. Never imports MLX."""
