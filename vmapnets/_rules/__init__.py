"""The formulas of training, each written once for every engine, as `language.py` describes."""
