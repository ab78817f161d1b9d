"""Moment restrictions, instrumental variables and counterfactuals."""
