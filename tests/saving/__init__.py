"""Files, pickles and exports, and what earlier releases saved."""
