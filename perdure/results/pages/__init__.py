"""HTML pages. Each is one file, which runs no script and fetches nothing."""
