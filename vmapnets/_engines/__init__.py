"""Engines advance the members of a job by one round. `contract` says how."""
