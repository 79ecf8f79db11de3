"""One module for each subcommand, with `register(commands)`."""
