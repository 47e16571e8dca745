"""Generation from an exported decoder, in any runtime."""
