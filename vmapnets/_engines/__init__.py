"""Engines train members. `contract` and `trainer` say how, and `table` lists them."""
