"""Saved calls: folders that hold all that it takes to study a call on another machine."""
