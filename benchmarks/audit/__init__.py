"""The audit: every interval, band and p-value, on random data sets with known truth."""
