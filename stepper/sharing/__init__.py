"""Saves a call for someone else and opens it again, leaving out what they must not see."""
