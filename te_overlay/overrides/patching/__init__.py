"""Changing names in other modules, as they are imported, and taking the changes back."""
