"""Values in their numpy form: dtypes, containers, conversion, hashes and files."""
