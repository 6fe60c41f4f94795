"""A report as one HTML file. Each module works out a part as plain data, which a template draws."""
