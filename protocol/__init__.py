"""What the gateway and the workers agree on. Imports neither of them, nor MLX."""
