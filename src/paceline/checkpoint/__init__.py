"""Hub and folder access, strict tensor loading, and weight formats."""
