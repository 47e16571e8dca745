"""All that knows modules and model libraries."""
