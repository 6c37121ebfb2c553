"""Engines train members. `contract` and `trainer` define the interface, and `table` lists them."""
