"""Every mlx-lm architecture, tiny and random, against stock mlx-lm."""
