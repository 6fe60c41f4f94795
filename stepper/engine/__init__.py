"""Runs a graph node by node, with no knowledge of any framework."""
