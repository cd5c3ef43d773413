"""`gateway bench`: the same seeded workloads, over HTTP, on any OpenAI-style servers."""
