"""The functions that scripts call. `htctune/__init__.py` exports them, and docs/api.md lists them."""
