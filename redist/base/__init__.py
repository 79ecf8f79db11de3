"""What every package needs and none owns: dtypes, files, text for people, and immutable values."""
