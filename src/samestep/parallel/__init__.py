"""Everything that passes between processes."""
