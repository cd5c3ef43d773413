"""The real Claude Code, Codex and OpenCode, each through `gateway launch`, against a puppet."""
