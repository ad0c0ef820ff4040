"""Universal attacks and backdoors."""
