"""The Python parts of Headrace: its launcher, its chat template worker and the binding of its delta-rule library."""
