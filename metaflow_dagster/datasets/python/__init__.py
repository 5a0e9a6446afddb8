"""The user's own Python functions as datasets: calling them, reading what they give, and reporting their errors."""
