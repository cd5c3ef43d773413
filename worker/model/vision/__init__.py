"""Images: mlx-vlm's processors and encoders, in front of mlx-lm's language model."""
