"""Making a simulator's runs: here or on an executor, despite crashes and hangs."""
