"""The ops of native graphs, by family. Each is an `Op`: a numpy kernel beside its gradient."""
