"""`evaluate`, its suites and its reports."""
