"""Point files, data sets, checkpoints and generated shapes."""
