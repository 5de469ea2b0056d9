"""The `htctune` command, which runs on the access point. Nothing here imports torch."""
