"""The only package that imports MLX. Everything here runs on the main thread."""
