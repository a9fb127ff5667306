"""Values with derivatives in Python: numbers that keep theirs, and what follows when one is stripped."""
