"""Between text and tokens. This state lives in the gateway, so it outlives a worker."""
