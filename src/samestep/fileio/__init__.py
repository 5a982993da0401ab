"""Reading and writing files: durably, as JSON lines, and as YAML."""
