"""Which tokens of which requests to compute next. Plain integers, no tensors."""
