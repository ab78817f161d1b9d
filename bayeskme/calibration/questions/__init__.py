"""The questions that follow a fit: its density, what it learned, and which rival is right."""
