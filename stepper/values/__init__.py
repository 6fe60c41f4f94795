"""Values in their numpy form: dtypes, containers, conversion and files."""
