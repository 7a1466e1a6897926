"""The command line. The library returns values; only this package prints."""
