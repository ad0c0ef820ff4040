"""Input checks, `Clouds`, seeds, threads, atomic files and processes."""
