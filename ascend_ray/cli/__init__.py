"""The `ascend-ray` command: one file per subcommand."""
