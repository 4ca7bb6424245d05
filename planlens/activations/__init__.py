"""Arrays with labelled rows, and their files."""
