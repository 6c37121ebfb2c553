"""What comes out of a call: studies, scores, ensembles, intervals, tables and plots."""
