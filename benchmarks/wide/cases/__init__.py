"""The cases, in one module for each folder of the package."""
