"""Reading the files that people already have: tar, parquet, JSONL and tokens, local or at a URL."""
