"""Shows results as pandas tables, text, HTML and plots."""
