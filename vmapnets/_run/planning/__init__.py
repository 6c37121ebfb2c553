"""Cuts members into jobs, and decides on which engine and device each job is cheapest."""
