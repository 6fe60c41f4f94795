"""The terminal, its commands, and what they print."""
