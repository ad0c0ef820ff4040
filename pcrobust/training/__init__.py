"""`fit`, augmentation, PSFT and its baselines."""
