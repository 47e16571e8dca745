"""Tools that read and edit an FX graph."""
