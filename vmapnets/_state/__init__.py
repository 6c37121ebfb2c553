"""Holds what a study knows about its training: each member's recipe, progress and scores."""
