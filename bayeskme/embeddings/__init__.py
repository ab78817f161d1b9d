"""Embeddings, and the estimators and rules that give their weights."""
