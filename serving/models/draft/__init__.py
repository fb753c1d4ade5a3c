"""The networks that draft, and the form in which their weights travel."""
