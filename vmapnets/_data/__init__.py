"""From frames and arrays to one matrix, lists of row numbers and scalings."""
