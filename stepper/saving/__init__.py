"""The format of a saved call, and all that the frameworks share in writing and reading it."""
