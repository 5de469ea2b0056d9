"""Shows, stops, exports and cleans up the runs of this folder."""
