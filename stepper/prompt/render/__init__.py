"""Values and reports as lines of text, and as pictures."""
