"""Steps that need no model."""
