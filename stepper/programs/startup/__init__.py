"""The folder that a watched program's Python processes get on their `PYTHONPATH`."""
