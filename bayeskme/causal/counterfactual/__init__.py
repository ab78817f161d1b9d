"""What would have happened under another treatment or policy."""
