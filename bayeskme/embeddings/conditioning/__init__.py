"""The distribution of one variable given another: conditioning, Bayes' rule and filtering."""
