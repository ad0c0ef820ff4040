"""One module for each file format. Each has `read`, and `create` where new files can be made."""
