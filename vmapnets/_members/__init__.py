"""The members of a study as columns: who they are, how they train, how far they are."""
