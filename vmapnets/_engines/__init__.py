"""Engines train members. `contract.py` defines their interface, and `table.py` lists them."""
