"""Questions about a run, each answered by a function that returns a report."""
