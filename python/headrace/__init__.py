"""The Python parts of Headrace: its launcher and its chat template worker."""
