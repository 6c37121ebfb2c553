"""Cuts members into jobs and decides where each is cheapest."""
