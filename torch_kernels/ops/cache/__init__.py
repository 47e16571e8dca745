"""The ops on a cache of keys and values."""
