"""The ways in which models write tool calls: one module a format, over shared parts."""
