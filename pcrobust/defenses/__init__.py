"""`defend`, and the steps that need a model."""
