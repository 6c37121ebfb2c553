"""The contract that every engine keeps, the rules that they share, and the CPU's engines."""
