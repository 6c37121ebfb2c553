"""Turns the user's frames and arrays into one matrix, lists of row numbers and scalings."""
