"""What runs on the access point: the `htctune` command. Nothing here imports torch."""
