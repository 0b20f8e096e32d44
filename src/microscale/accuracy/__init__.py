"""What quantizing costs, and ways to lose less."""
