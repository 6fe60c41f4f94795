"""The interactive prompt: its terminal, its commands, and the text and pictures that they show."""
